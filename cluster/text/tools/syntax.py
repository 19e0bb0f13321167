"""How a family of models writes a tool call."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolSyntax:
    """A call is ``opener``, a JSON object with a name and arguments, and ``closer``."""

    used_by: Callable[[str], bool]  # given the text of a chat template
    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    separator: str = "\n"  # between parallel calls
    bare: bool = False  # an answer that starts with the object is a call even with no opener
    one_call_per_message: bool = False  # all that the template can render
