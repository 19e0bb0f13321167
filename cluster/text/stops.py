"""Finding strings in text that arrives in pieces."""


def undecided_from(text: str, marker: str) -> int:
    """Where the longest end of ``text`` that could still grow into ``marker`` starts."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


class StopScanner:
    """Passes text through up to the first stop string, holding back what may be its start."""

    def __init__(self, stops: tuple[str, ...], include: bool) -> None:
        self._stops = stops
        self._include = include
        self._held = ""
        self.found: str | None = None

    def push(self, text: str, armed: bool = True) -> str:
        """While not ``armed``, a stop string that ends in ``text`` is ordinary text."""
        old = len(self._held)
        text = self._held + text
        if armed:
            hits = [
                (at, len(stop), stop)
                for stop in self._stops
                if (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
            ]
            if hits:
                at, length, self.found = min(hits)
                self._held = ""
                return text[: at + length if self._include else at]
        safe = min(undecided_from(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
