"""Reading settings that were written for vLLM."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwell.cluster.config.values import Patch, key_name, literal, parse_block
from shardwell.cluster.config.vllm_options import (
    ABSENT,
    DETECTED,
    OPPOSITES,
    OPTIONS,
    OTHER_DRAFTERS,
    RENAMED,
    TASKS,
    UNNEEDED,
    UNNEEDED_FOR_DRAFTS,
)
from shardwell.core.errors import ConfigError

_OFF = ("", "0", "0.0", "false", "no", "none", "null", "off")
_ON = ("1", "on", "true", "yes")


@dataclass
class Translation:
    """A set of values, once vLLM's have been taken out."""

    ours: dict[str, Any] = field(default_factory=dict)
    unneeded: dict[str, str] = field(default_factory=dict)  # each with its reason
    refused: dict[str, str] = field(default_factory=dict)  # each with what to do

    @property
    def notice(self) -> str:
        names = defaultdict[str, list[str]](list)
        for name, reason in self.unneeded.items():
            names[reason].append(name)
        groups = (f"{', '.join(group)} ({reason})" for reason, group in names.items())
        return f"Not needed here, and ignored: {'; '.join(groups)}."


def respell(
    values: Mapping[str, Any],
    switches: Collection[str],
    origin: Callable[[tuple[str, ...]], str] = lambda path: "",
) -> dict[str, Any]:
    """With our names for renamed options, and ``no_x: true`` as ``x: false``.

    Do this to each source before merging them, so that a flag overrides a file's other spelling.
    """
    ours: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    nested = []
    for key, value in values.items():
        name = spelling = key_name(key)
        if name.startswith("no_") and (name[3:] in switches or name[3:] in OPTIONS):
            name, value = name[3:], _negated(value, f"{origin((spelling,))}{spelling}")
        if name in OPPOSITES:
            name, value = OPPOSITES[name], _negated(value, f"{origin((spelling,))}{spelling}")
        name, *inner = RENAMED.get(name, (name,))
        if inner:
            nested.append((name, inner[0], value))
        elif name in ours and ours[name] != value:
            other = f", as {spellings[name]} and {spelling}" if spellings[name] != spelling else ""
            raise ConfigError(f"{origin((spelling,))}{name} is given twice{other}. Keep one.")
        else:
            ours[name], spellings[name] = value, spelling
    for name, key, value in nested:
        if value is not None:
            ours[name] = _with_key(ours.get(name), key, value)
    return ours


def translate(values: Mapping[str, Any]) -> Translation:
    """``values`` have been respelled."""
    result = Translation()
    for name, value in values.items():
        if name in OPTIONS and value is None:
            continue
        if name in UNNEEDED:
            result.unneeded[name] = UNNEEDED[name]
        elif name == "task" and _word(value) in TASKS:
            result.ours = TASKS[_word(value)] | result.ours
        elif name in ABSENT and (_is_off(value) or _word(value) in ABSENT[name].harmless):
            result.unneeded[name] = "Shardwell works that way"
        elif name in ABSENT:
            result.refused[name] = ABSENT[name].advice
        elif _word(value) in DETECTED.get(name, ()):
            result.unneeded[name] = "the checkpoint's format is detected"
        elif name == "speculative_config" and isinstance(block := _block(value), Mapping):
            _translate_drafting(block, values.get("model"), result)
        else:
            result.ours[name] = value
    return result


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _negated(value: Any, subject: str) -> bool | None:
    if _word(value) not in _ON + _OFF:
        raise ConfigError(f"{subject} must be true or false.")
    return None if value is None else _word(value) in _OFF


def _block(value: Any) -> Any:
    try:
        return parse_block(value)
    except ValueError:
        return value  # which validation reports


def _with_key(block: Any, key: str, value: Any) -> Any:
    if not isinstance(parsed := _block(block) or {}, Mapping):
        return block
    changed = {**parsed, key: literal(value) if isinstance(value, str) else value}
    return Patch(changed) if block is None or isinstance(block, Patch) else changed


def _is_off(value: Any) -> bool:
    """Also for counts by kind, such as ``{"image": 0}`` or ``image=0,video=0``."""
    if isinstance(block := _block(value), Mapping):
        return all(map(_is_off, block.values()))
    return _word(value) in _OFF or bool(re.fullmatch(r"(\w+=0,?)+", _word(value)))


def _translate_drafting(block: Mapping[str, Any], served: Any, result: Translation) -> None:
    ours = {key_name(key): value for key, value in block.items() if value is not None}
    method, model = _word(ours.get("method", "")).strip("[]"), _word(ours.get("model", ""))
    if method in OTHER_DRAFTERS:
        result.refused["speculative_config"] = (
            f"{method} is not supported. Use a draft `model`, or the method mtp or ngram."
        )
        return
    if model.strip("[]") in ("ngram", "mtp"):
        method = method or model.strip("[]")
        del ours["model"]
    if method.endswith("mtp"):  # which has a name for each family
        method = "mtp"
        if model == _word(served):
            ours.pop("model", None)
    if method:
        ours["method"] = "ngram" if method == "ngram_gpu" else method
    for key in ours.keys() & UNNEEDED_FOR_DRAFTS:
        result.unneeded[f"speculative_config.{key}"] = "drafts follow the model and the load"
        del ours[key]
    result.ours["speculative_config"] = ours
