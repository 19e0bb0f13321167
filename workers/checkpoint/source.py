"""Where a model, tokenizer or adapter comes from."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Source:
    """A folder, or a hub repository pinned to one commit so that all hosts read the same files."""

    location: str  # absolute path or repository id
    hub: Literal["huggingface", "modelscope"] | None = None  # None for a folder
    commit: str | None = None


@dataclass(frozen=True)
class Adapter:
    name: str
    source: Source
    digest: str  # of its content, which is what the prefix cache and the runners know it by
