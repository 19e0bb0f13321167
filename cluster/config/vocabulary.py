"""Which ids a tokenizer has, read from its files without loading it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwell.core.errors import CheckpointError
from shardwell.workers.checkpoint.tokenizer import sentence_piece
from shardwell.workers.checkpoint.tokenizer.loading import converted_format

_PATTERNS = ("tokenizer.json", "vocab.json", "merges.txt", "*.model", "*.tiktoken", "tekken.json")


@dataclass(frozen=True)
class TokenizerIds:
    digest: str  # equal where the same ids mean the same text
    num_token_ids: int | None  # None where only the tokenizer's own code could tell
    unused_token_ids: tuple[int, ...] = ()


def read_vocabulary(folder: Path, vocab_size: int) -> TokenizerIds:
    """``vocab_size`` is the model's, which is often padded beyond the tokenizer's."""
    paths = [path for pattern in _PATTERNS for path in sorted(folder.glob(pattern))]
    if not paths:
        raise CheckpointError(
            f"{folder} has no tokenizer.json or other vocabulary. Copy the tokenizer's files "
            "there, or set `tokenizer` to the base model."
        )
    files = {path.name: path.read_bytes() for path in paths}
    try:
        added = _added_tokens(folder)
        ids = _own_ids(folder, files)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        raise CheckpointError(
            f"The tokenizer files in {folder} are damaged ({error}). Download them again; a git "
            "clone needs `git lfs pull`."
        ) from error
    digest = hashlib.sha256(repr((vocab_size, sorted(added.items()))).encode())
    for content in files.values():
        digest.update(content)
    if ids is None:
        return TokenizerIds(digest.hexdigest(), None)
    ids |= added.keys()
    count = min(vocab_size, max(ids, default=0) + 1)
    unused = tuple(each for each in range(count) if each not in ids)
    return TokenizerIds(digest.hexdigest(), count, unused)


def first_difference(model: Path, draft: Path) -> str | None:
    """Between two folders' tokenizer.json, but for added tokens, which relatives often change."""
    try:
        ours, theirs = (
            _json(folder / "tokenizer.json").get("model", {}).get("vocab")
            for folder in (model, draft)
        )
    except (ValueError, AttributeError) as error:
        raise CheckpointError(
            f"tokenizer.json is damaged in {model} or {draft}: {error}."
        ) from None
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return None
    moved = (token for token, id in ours.items() if theirs.get(token, id) != id)
    if (token := next(moved, None)) is None:
        return None
    return f"{token!r} is id {theirs[token]} there, and {ours[token]} in the model's"


def _own_ids(folder: Path, files: dict[str, bytes]) -> set[int] | None:
    if "tokenizer.json" in files:
        tokenizer = json.loads(files["tokenizer.json"])
        vocab = tokenizer["model"]["vocab"]  # a list in a unigram model
        ids = set(vocab.values() if isinstance(vocab, dict) else range(len(vocab)))
        return ids | {token["id"] for token in tokenizer.get("added_tokens") or ()}
    if converted := converted_format(folder):
        return set(range(converted.count_ids(folder)))
    if "vocab.json" in files:
        return set(json.loads(files["vocab.json"]).values())
    if sentence_piece.has_file(folder):
        return set(range(sentence_piece.count_ids(folder)))
    return None


def _added_tokens(folder: Path) -> dict[int, str]:
    added = {number: text for text, number in _json(folder / "added_tokens.json").items()}
    decoder = _json(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
    return added | {int(number): token["content"] for number, token in decoder.items()}


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
