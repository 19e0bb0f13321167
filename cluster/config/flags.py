"""Every setting as a command-line flag."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from shardwell.cluster.config.settings import Settings

_PREFIX = "setting_"  # keeps them apart from the command's own parameters
_SHORT = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}
_METAVARS = {
    "gpus": "4,5",
    "kv_cache_memory_bytes": "SIZE",
    "lora_modules": "NAME=PATH",
    "rope_scaling": "JSON",
    "speculative_config": "JSON",
    "watchdog": "JSON",
}


def with_settings_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a typer command's ``overrides`` parameter by the flags, and pass it those given.

    Values go through as text, so that a flag is read exactly as the same key in a file is.
    """
    own = inspect.signature(command, eval_str=True).parameters
    flags = [
        _flag(name, field)
        for name, field in Settings.model_fields.items()
        if name != "format_version"
    ]
    parameters = [each for each in own.values() if each.name != "overrides"] + flags

    @functools.wraps(command)
    def run(*args: Any, **keywords: Any) -> None:
        given = {flag.name.removeprefix(_PREFIX): keywords.pop(flag.name, None) for flag in flags}
        overrides = {name: value for name, value in given.items() if value not in (None, [])}
        command(*args, overrides=overrides, **keywords)

    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    word = name.replace("_", "-")
    kind: Any = list[str] if name == "lora_modules" else str
    spelling, metavar = f"--{word}", _METAVARS.get(name, "VALUE")
    notes = [field.description or ""]
    if field.annotation is bool:
        kind, spelling = bool, f"--{word}/--no-{word}"
        notes.append(f"{'On' if field.default else 'Off'} by default.")
    elif get_origin(field.annotation) is Literal:
        notes.append(f"One of: {', '.join(get_args(field.annotation))}.")
    elif isinstance(field.default, int | float | str):
        notes.append(f"Default: {field.default}.")
    option = typer.Option(
        spelling,
        *_SHORT.get(name, []),
        metavar=None if kind is bool else metavar,
        help=" ".join(notes),
        show_default=False,
        rich_help_panel="Switches" if kind is bool else "Settings",  # together, names get cut
    )
    return inspect.Parameter(
        _PREFIX + name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )
