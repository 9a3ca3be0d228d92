"""Log output and progress reporting, both on standard error."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm.asyncio import tqdm  # the base class that huggingface_hub requires

logger = logging.getLogger(__name__)

BAR_DELAY_SECONDS = 1
PROGRESS_LOG_INTERVAL_SECONDS = 15
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline

Item = TypeVar("Item")


def replace_control_characters(text: str) -> str:
    """Make text from a file or a model safe to print on a terminal."""
    return CONTROL_CHARACTERS.sub("\ufffd", text)


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + replace_control_characters(self.format(record)), file=sys.stderr)


_HANDLER = _StandardErrorHandler()


def configure_logging() -> None:
    """Print Octavo's info messages and warnings. The CLI calls this; a library caller configures `logging` itself."""
    package_logger = logging.getLogger("octavo")
    package_logger.setLevel(logging.INFO)
    package_logger.addHandler(_HANDLER)


class ProgressBar(tqdm):
    """A transient progress bar that appears after a delay, and only on a terminal."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"leave": False, "delay": BAR_DELAY_SECONDS, "smoothing": 0, "disable": not sys.stderr.isatty()}
        super().__init__(*args, **options)

    def display(self, *args: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] >= self.delay:  # huggingface_hub redraws regardless of the delay
            super().display(*args, **options)


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Iterate over `items` with a progress bar on a terminal, and with periodic log lines otherwise."""
    if sys.stderr.isatty():
        return ProgressBar(items, description, total)
    if total is None and isinstance(items, Sized):
        total = len(items)
    return _log_progress(items, description, total)


def _log_progress(items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    last_log_time = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        del item  # it may be large, and the next one is built before the name is rebound
        if time.monotonic() - last_log_time >= PROGRESS_LOG_INTERVAL_SECONDS:
            logger.info("%s: %d%s", description, count, f" of {total}" if total else "")
            last_log_time = time.monotonic()
