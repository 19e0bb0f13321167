"""Prompt lookup: guess that a text goes on as it did the last time that it said the same."""

from array import array
from itertools import cycle, islice

_WIDTH = array("i").itemsize


class PromptLookup:
    """One request's."""

    def __init__(self, min_match: int, max_match: int) -> None:
        self._min_match, self._max_match = min_match, max_match
        self._text = bytearray()  # the tokens, so that searching runs in C

    def propose(self, tokens: list[int], count: int) -> list[int]:
        """The ``count`` tokens that should follow, or none."""
        self._text += array("i", tokens[len(self._text) // _WIDTH :]).tobytes()
        for length in range(min(self._max_match, len(tokens) - 1), self._min_match - 1, -1):
            if (follows := self._find(length)) is not None:
                # A match near the end means that the text is in a loop.
                return list(islice(cycle(tokens[follows : follows + count]), count))
        return []

    def _find(self, length: int) -> int | None:
        """The position after the latest earlier occurrence of the last ``length`` tokens."""
        needle = self._text[-length * _WIDTH :]
        end = len(self._text) - _WIDTH
        while (at := self._text.rfind(needle, 0, end)) >= 0:
            if at % _WIDTH == 0:
                return at // _WIDTH + length
            end = at + len(needle) - 1
        return None
