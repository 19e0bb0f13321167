"""The messages that a group gets while no step is in flight. Each gets a ``ControlReply``."""

from dataclasses import dataclass

from msgspec import Struct

from shardwell.workers.checkpoint.source import Adapter


class StageAdapters(Struct, array_like=True, tag=10):
    """Load these, which include all that are loaded. A rank does it alone, and may refuse."""

    adapters: tuple[Adapter, ...]


class CommitAdapters(Struct, array_like=True, tag=11):
    """Keep only these of the staged ones, and warm up, which all ranks must do together."""

    adapters: tuple[Adapter, ...]


class CaptureGraph(Struct, array_like=True, tag=20):
    """Capture the passes of one bucket, which all ranks must do together."""

    size: int


Control = StageAdapters | CommitAdapters | CaptureGraph


@dataclass(frozen=True)
class ControlReply:
    """Encoded as a map, which is what tells it from a ``StepResult``."""

    refusal: str | None = None
