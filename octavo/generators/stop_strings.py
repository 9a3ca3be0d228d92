"""Ending streamed text before a stop string."""

from collections.abc import Sequence


class StopStringFilter:
    """Passes text through, but withholds any suffix that could begin a stop string."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._withheld_text = ""
        self.has_stopped = False

    def push(self, new_text: str, finished: bool) -> str:
        """Return the text that is known to precede every stop string."""
        text = self._withheld_text + new_text
        stop_indices = [text.index(stop_string) for stop_string in self._stop_strings if stop_string in text]
        if stop_indices:
            self.has_stopped = True
            return text[: min(stop_indices)]
        end = len(text) if finished else self._find_partial_match(text)
        self._withheld_text = text[end:]
        return text[:end]

    def _find_partial_match(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop_string.startswith(text[start:]) for stop_string in self._stop_strings):
                return start
        return len(text)
