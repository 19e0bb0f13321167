"""Second ways to do a GPU kernel's work. Each is used only on a card where it has proved faster.

Free of torch, since the driver sees their names among the kernels that a group does without.
"""

from dataclasses import dataclass
from typing import Literal

Method = Literal[
    "scaled_mm", "grouped_mm", "cudnn", "cudnn_context", "pipelined_decode", "dependent_launch"
]

_ANY = 1 << 30
#: A shorter prompt spends too little of its time in attention to repay cuDNN's plan and padding.
CUDNN_TOKENS = 2048


@dataclass(frozen=True)
class Candidate:
    """A method, for a range of rows. A range ends at a power of two, which the warm-up runs."""

    method: Method
    least: int = 1
    most: int = _ANY

    @property
    def name(self) -> str:
        if self.most < _ANY:
            return f"{self.method}, {self.least} to {self.most} rows"
        return f"{self.method}, from {self.least} rows" if self.least > 1 else self.method


CANDIDATES = {
    candidate.name: candidate
    for candidate in (
        Candidate("scaled_mm", 257),
        Candidate("scaled_mm", 33, 256),
        Candidate("scaled_mm", 1, 32),
        Candidate("grouped_mm", 513),
        Candidate("grouped_mm", 65, 512),
        Candidate("cudnn", CUDNN_TOKENS),
        Candidate("cudnn_context", CUDNN_TOKENS),
        Candidate("pipelined_decode"),
        Candidate("dependent_launch"),
    )
}
