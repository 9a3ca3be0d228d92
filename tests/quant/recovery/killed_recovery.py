"""Runs `recover`, and dies of SIGKILL in step 5. Arguments: the artifact, the output directory, and options as JSON."""

import json
import os
import signal
import sys

import octavo
from octavo.quant.recovery.trainer import Trainer

KILL_STEP = 5


def main():
    artifact, out, options = sys.argv[1:]
    update_weights = Trainer.update_weights

    def update_or_kill(trainer, step, initial_kl):
        if step == KILL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        update_weights(trainer, step, initial_kl)

    Trainer.update_weights = update_or_kill
    octavo.recover(artifact, out, **json.loads(options))


if __name__ == "__main__":
    main()
