"""Loads a folder's tokenizer, the same whichever optional packages are installed."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from shardwell.core.errors import CheckpointError
from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.checkpoint.tokenizer import kimi, sentence_piece, tekken
from shardwell.workers.checkpoint.tokenizer.config import (
    TokenizerConfig,
    read_json,
    read_templates,
    read_tokenizer_config,
)

_JSON = "tokenizer.json"
_BYTE_LEVEL = re.compile(rb'"type":\s*"ByteLevel"')


class ConvertedFormat(Protocol):
    """A vocabulary that we convert, since transformers misreads it or needs more to read it."""

    def is_in(self, folder: Path) -> bool: ...

    def count_ids(self, folder: Path) -> int: ...

    def default_roles(self, folder: Path) -> dict[str, str]: ...

    def convert(self, folder: Path) -> tokenizers.Tokenizer: ...


_CONVERTED: tuple[ConvertedFormat, ...] = (tekken, kimi, sentence_piece)


@dataclass(frozen=True)
class LoadedTokenizer:
    hf: Any  # transformers' object, which renders templates
    rust: Any  # None if only a repository's own code can tokenize
    has_json: bool  # whether ``tokenizer_json`` can describe it
    template_advice: str = ""  # another way than the setting to get a chat template


def import_without_torch() -> None:
    """Import transformers as if torch were absent, which saves seconds and hundreds of MB.

    transformers then cannot build models in this process, so call it only in one that we own.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    logger = logging.getLogger("transformers")

    def unless_about_torch(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger.addFilter(unless_about_torch)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with _one_scan():
            from transformers import AutoTokenizer  # noqa: F401
    finally:
        del sys.modules["torch"]
        logger.removeFilter(unless_about_torch)


@contextlib.contextmanager
def _one_scan() -> Iterator[None]:
    """transformers reads all its models' sources twice as it loads, for 0.4 s each time.

    It caches the result, but asks first by the folder and then by a file in it.
    """
    import transformers

    imports = sys.modules.get("transformers.utils.import_utils")
    name = "create_import_structure_from_path"
    models = Path(transformers.__file__).parent / "models"
    if (scan := getattr(imports, name, None)) is None:  # another release: it only takes longer
        yield
        return
    setattr(imports, name, lambda path: scan(models if path == f"{models}/__init__.py" else path))
    try:
        yield
    finally:
        setattr(imports, name, scan)


def converted_format(folder: Path) -> ConvertedFormat | None:
    """A tokenizer.json comes first: it is where a fine-tuned model's added tokens are."""
    if (folder / _JSON).exists():
        return None
    return next((each for each in _CONVERTED if each.is_in(folder)), None)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> LoadedTokenizer:
    settings = read_json(folder / "tokenizer_config.json", dict[str, Any])
    auto_map = settings.get("auto_map") or {}
    has_code = bool(auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map)
    runs_code, has_json = has_code and trust_remote_code, (folder / _JSON).exists()
    converted = converted_format(folder)
    if has_code and not (runs_code or converted or has_json or _has_plain_vocabulary(folder)):
        raise CheckpointError(
            f"Only its repository's code can read the tokenizer in {folder}. Set "
            "`trust_remote_code: true` to run that, or `tokenizer` to one with a tokenizer.json."
        )
    try:
        rust = converted.convert(folder) if converted else None
        if converted and not runs_code:
            config = read_tokenizer_config(folder)
            hf = _wrapped(rust, converted.default_roles(folder) | dict(config.roles))
        else:  # Kimi K2.5's code still matters: it writes the tools for the template
            hf = _from_pretrained(folder, settings, has_code, trust_remote_code)
    except CheckpointError:
        raise
    except Exception as error:
        advice = "Set `tokenizer` to a folder or repository that has one."
        if converted and runs_code:
            advice = "This one also loads without its code: unset `trust_remote_code`."
        raise CheckpointError(
            f"The tokenizer in {folder} cannot be loaded: {str(error).rstrip('. ')}. {advice}"
        ) from error
    if rust is None or not runs_code:
        rust = getattr(hf, "backend_tokenizer", None)

    advice = ""
    if not hf.chat_template:
        hf.chat_template = TokenizerConfig(templates=read_templates(folder)).chat_template
    if not hf.chat_template and tekken.is_in(folder):
        hf.chat_template = tekken.makers_template(folder)
        advice = "For Mistral's own, `pip install -U mistral-common` and start again."
    described = has_json or converted is not None or (rust is not None and not runs_code)
    return LoadedTokenizer(hf, rust, described, advice)


def tokenizer_json(folder: Path) -> str:
    """The folder's tokenizer.json, or what it would hold. No code of the folder's is run."""
    if (folder / _JSON).exists():
        return (folder / _JSON).read_text(encoding="utf-8-sig")
    if converted := converted_format(folder):
        return str(converted.convert(folder).to_str())
    import_without_torch()
    return str(load_tokenizer(folder).rust.to_str())


def _has_plain_vocabulary(folder: Path) -> bool:
    return (folder / "vocab.json").exists() or sentence_piece.has_file(folder)


def _wrapped(rust: Any, roles: dict[str, str]) -> Any:
    from transformers import TokenizersBackend

    known = {role: text for role, text in roles.items() if rust.token_to_id(text) is not None}
    return TokenizersBackend(tokenizer_object=rust, **known)


def _from_pretrained(folder: Path, settings: dict[str, Any], has_code: bool, trusted: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    config = _model_config(folder)
    named = str(settings.get("tokenizer_class") or getattr(config, "tokenizer_class", None) or "")
    as_stored = named.startswith("MistralCommon")
    if (folder / _JSON).exists():
        # Llama's class puts SentencePiece's rules in place of the file's, and DeepSeek names it.
        as_stored |= named.startswith("Llama") and _is_byte_level(folder / _JSON)
    if as_stored and not (has_code and trusted):
        return TokenizersBackend.from_pretrained(folder)
    # Without mistral_format, installing mistral-common gives a class that renders no templates.
    return AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=trusted, mistral_format=False
    )


def _is_byte_level(path: Path) -> bool:
    return bool(_BYTE_LEVEL.search(path.read_bytes()))


def _model_config(folder: Path) -> Any:
    """Only what chooses a tokenizer's class.

    Given the whole, transformers would validate the model's settings, and run the model's code.
    """
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    path = folder / "config.json"
    values = JsonConfig.read(path).values if path.exists() else {}
    model_type = str(values.get("model_type"))
    config = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    for key in values.keys() & {"tokenizer_class", "model_name"}:
        setattr(config, key, values[key])
    return config
