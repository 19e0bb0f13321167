"""Tool-call syntaxes. A new one is a file in this folder and an entry in ``SYNTAXES``."""

from shardwell.cluster.text.tools.hermes import HERMES
from shardwell.cluster.text.tools.llama3 import LLAMA3
from shardwell.cluster.text.tools.syntax import ToolSyntax

__all__ = ["HERMES", "LLAMA3", "ToolSyntax", "syntax_of"]

SYNTAXES = (HERMES, LLAMA3)


def syntax_of(template: str) -> ToolSyntax | None:
    return next((syntax for syntax in SYNTAXES if syntax.used_by(template)), None)
