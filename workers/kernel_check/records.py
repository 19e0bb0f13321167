"""What the kernel check found, kept on disk so that a recovery or a later start need not ask."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

#: A record of any other version is ignored, and the check runs again.
FORMAT_VERSION = 2


class Outcome(msgspec.Struct, frozen=True):
    won: bool
    detail: str


class Record(msgspec.Struct):
    version: int
    subject: str  # the card, the versions and the shapes
    failures: dict[str, str]  # why, by kernel
    candidates: dict[str, Outcome]


def path_of(subject: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(subject.encode()).hexdigest()[:24]
    return Path(home, "shardwell", "kernel-checks", f"{name}.json")


def read(subject: str) -> Record | None:
    try:
        record = msgspec.json.decode(path_of(subject).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None
    return record if record.version == FORMAT_VERSION else None


def write(subject: str, failures: Mapping[str, str], candidates: Mapping[str, Outcome]) -> None:
    """Adds to what another rank of the same shape may have found. A loss on either stands."""
    record = read(subject) or Record(FORMAT_VERSION, subject, {}, {})
    record.failures |= failures
    losses = {name: each for name, each in record.candidates.items() if not each.won}
    record.candidates |= {**candidates, **losses}
    path, content = path_of(subject), msgspec.json.encode(record)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(msgspec.json.format(content))
        os.replace(draft.name, path)
    except OSError as error:
        log.warning("Every start will check the kernels, as %s cannot be written: %s", path, error)
