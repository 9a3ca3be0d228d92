"""Trains the two-block GPT-J of the regression gate, and writes it to ci/tiny_gptj in bfloat16.

Training differs between CPUs, so the result is committed. After retraining, run `python -m ci.gate gptj --update`.

Usage: python -m ci.train_gptj
"""

import torch

from ci.gate import TINY_GPTJ
from octavo.mlperf.tasks import TASKS
from tests import tiny

TRAINING_STEPS = 250
BATCH_SIZE = 3
OUTLIER_CHANNELS = slice(None, None, 40)
OUTLIER_FACTOR = 100


@torch.no_grad()
def add_activation_outliers(model):
    """Scale a few channels of each block's input like a real GPT-J's, and undo that in the weights that read them."""
    for block in model.transformer.h:
        block.ln_1.weight[OUTLIER_CHANNELS] *= OUTLIER_FACTOR
        block.ln_1.bias[OUTLIER_CHANNELS] *= OUTLIER_FACTOR
        for consumer in (block.attn.q_proj, block.attn.k_proj, block.attn.v_proj, block.mlp.fc_in):
            consumer.weight[:, OUTLIER_CHANNELS] /= OUTLIER_FACTOR


def main():
    """The model memorizes the bundled sample's summaries, so that its ROUGE scores are high and stable."""
    tokenizer = tiny.build_tokenizer(True)
    task = TASKS["gptj"].load("sample", tokenizer)
    pairs = [(sample.tokens, tokenizer(row["output"]).input_ids) for sample, row in zip(task.samples, task.rows)]
    model = tiny.train_decoder(tiny.build_model("gptj"), pairs, steps=TRAINING_STEPS, batch=BATCH_SIZE)
    add_activation_outliers(model)
    tiny.save_checkpoint(model.bfloat16(), TINY_GPTJ)


if __name__ == "__main__":
    main()
