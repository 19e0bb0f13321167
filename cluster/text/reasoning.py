"""Separates a model's ``<think>`` text from its answer."""

from enum import Enum, auto

from shardwell.cluster.text.stops import undecided_from

OPEN = "<think>"
CLOSE = "</think>"


class Thinking(Enum):
    """Where the prompt leaves the model."""

    NEVER = auto()
    MAYBE = auto()  # it may open the tag itself, as Qwen3 does
    OPENED = auto()  # the template has opened the tag, as QwQ's does


class ReasoningSplitter:
    """The result does not depend on how the text is cut into pieces."""

    def __init__(self, opened: bool) -> None:
        self._thinking = opened
        self._at_start = True
        self._after_close = False
        self._held = ""

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """Returns the new reasoning and the new answer."""
        text, self._held = self._held + text, ""
        if self._at_start:
            head = text.lstrip()
            if head.startswith(OPEN):
                text, self._thinking = head[len(OPEN) :], True
            elif OPEN.startswith(head) and not last:
                self._held = text
                return "", ""
            self._at_start = False
        reasoning = ""
        if self._thinking:
            reasoning, closed, answer = text.partition(CLOSE)
            if not closed:
                safe = len(text) if last else undecided_from(text, CLOSE)
                self._held = text[safe:]
                return text[:safe], ""
            text, self._thinking, self._after_close = answer, False, True
        if self._after_close:
            text = text.lstrip("\n")
            self._after_close = not text
        return reasoning, text
