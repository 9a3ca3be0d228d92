"""The command line: parses arguments, calls the API function of the same name, and prints its result."""

import importlib
import io
import signal
import sys
import traceback
from types import FrameType

from octavo.cli.app import app
from octavo.errors import InputError
from octavo.utils.logging import configure_logging, replace_control_characters

EXIT_INVALID_INPUT = 2
EXIT_INTERNAL_ERROR = 3  # Python's default of 1 would be read as a failed gate
EXIT_SIGNAL_BASE = 128

# Importing a module registers its commands. This is their order in `--help`.
for _module_name in ("evaluation", "bench", "quantization", "inference", "predict", "export", "mlperf"):
    importlib.import_module(f"octavo.cli.commands.{_module_name}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text may not fit the terminal's encoding
    configure_logging()
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        app(prog_name="octavo")
    except (InputError, OSError) as error:
        print(f"error: {replace_control_characters(str(error))}", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except Exception:
        traceback.print_exc()
        sys.exit(EXIT_INTERNAL_ERROR)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    """Unwind the stack, so that the command stops its subprocesses and reports the stages that it kept."""
    sys.exit(EXIT_SIGNAL_BASE + signal_number)
