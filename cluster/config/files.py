"""Settings from a model's name or a YAML file, with flags or keywords laid over them."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shardwell.cluster.config.api_keys import as_block
from shardwell.cluster.config.document import read_document
from shardwell.cluster.config.settings import Settings
from shardwell.cluster.config.values import Adapters, Patch, key_name, parse_block, parse_free_form
from shardwell.core.errors import ConfigError

_SUFFIXES = (".yaml", ".yml")
#: An override changes only the keys that it names.
_MERGED = ("watchdog", "speculative_config", "pooler_config")
_DRAFT = ("speculative_config", "model")


def load_settings(
    model_or_yaml: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> Settings:
    """Raises ``ConfigError``. A file's paths are relative to it, an override's to the cwd."""
    given = {key: value for key, value in (overrides or {}).items() if value is not None}
    given = Settings.respell(given, lambda key: "")
    path = Path(os.path.expanduser(model_or_yaml))
    if not _is_settings_file(path):
        return Settings.from_keywords(**{"model": model_or_yaml, **given})

    document = read_document(path)
    written = Settings.respell(document.values, document.origin)
    values = written | given
    overridden: set[tuple[str, ...]] = {(key,) for key in given}
    folder = path.absolute().parent
    for key in (written.keys() & given.keys()) - set(_MERGED):
        if written[key] is not None and Patch in (type(written[key]), type(given[key])):
            try:
                values[key] = _patched(key, written[key], given[key], folder)
            except ValueError:
                where = document.origin((key,))
                raise ConfigError(
                    f"{where}{key} cannot be merged with the keys given for it. Make each a "
                    "valid block of keys and values."
                ) from None
    for key in _MERGED:
        with contextlib.suppress(ValueError):  # validation reports it
            under, over = written.get(key), parse_block(given.get(key))
            if isinstance(under, Mapping) and isinstance(over, Mapping):
                changes = {key_name(name): value for name, value in over.items()}
                values[key] = {**under, **changes}
                overridden = overridden - {(key,)} | {(key, name) for name in changes}

    def origin(key: tuple[str, ...]) -> str:
        return "" if {key, key[:1]} & overridden else document.origin(key)

    settings = Settings.from_mapping(values, origin)
    return _anchor(settings, folder, set(given), overridden)


def _patched(setting: str, under: Any, over: Any, folder: Path) -> Any:
    if setting == "api_key":
        return _merged(as_block(under), as_block(over))
    if setting == "lora_modules":
        adapters = TypeAdapter(Adapters).validate_python(under)
        return {name: _beside(folder, where) for name, where in adapters.items()} | over
    if setting in ("gpus", "rope_scaling") or setting not in Settings.model_fields:
        return _merged(parse_block(under), over)
    return _merged(parse_free_form(under), parse_free_form(over))


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return over
    return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}


def _is_settings_file(path: Path) -> bool:
    if os.path.isdir(path):
        return False
    if path.suffix.lower() in _SUFFIXES:
        return True
    # A file inside a checkpoint is a mistaken model, which locating it explains better.
    weights = path.suffix in (".safetensors", ".bin", ".gguf", ".pt", ".pth")
    return os.path.exists(path) and not weights and path.name != "config.json"


def _anchor(
    settings: Settings, folder: Path, skip: set[str], overridden: set[tuple[str, ...]]
) -> Settings:
    changes: dict[str, Any] = {}
    for key in ("model", "tokenizer", "chat_template"):
        value = getattr(settings, key)
        if value is not None and key not in skip and (path := _beside(folder, value)) != value:
            changes[key] = path
    if "model" in changes and settings.served_model_name is None:
        changes["served_model_name"] = settings.model
    if settings.lora_modules and "lora_modules" not in skip:
        adapters = settings.lora_modules.items()
        changes["lora_modules"] = {name: _beside(folder, where) for name, where in adapters}
    drafting = settings.speculative_config
    if drafting and drafting.model and not {_DRAFT[:1], _DRAFT} & overridden:
        beside = {"model": _beside(folder, drafting.model)}
        changes["speculative_config"] = drafting.model_copy(update=beside)
    return settings.model_copy(update=changes)


def _beside(folder: Path, value: str) -> str:
    """``value`` as an absolute path, unless it is a hub id or a template's text."""
    if is_template_text(value):
        return value
    relative = os.path.expanduser(value.replace("\\", "/"))
    path = os.path.normpath(folder / relative)
    return path if relative.startswith(("./", "../", "/")) or os.path.exists(path) else value


def is_template_text(value: str) -> bool:
    return "{{" in value or "{%" in value
