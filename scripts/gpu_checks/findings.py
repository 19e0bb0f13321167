"""One line of the report."""

import traceback
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "failed", "below target", "skipped"] = "ok"
    detail: str = ""
    value: float | None = None
    unit: str = ""
    target: float | None = None
    section: str = ""


def failure(name: str, error: Exception) -> Finding:
    """Prints the traceback, and keeps the gist for the table."""
    traceback.print_exception(error)
    return Finding(name, "failed", " ".join(f"{type(error).__name__}: {error}".split())[:300])
