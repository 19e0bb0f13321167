"""Hermes and Qwen: ``<tool_call>{"name": ..., "arguments": {...}}</tool_call>``."""

from shardwell.cluster.text.tools.syntax import ToolSyntax

# Other families put XML between the same tags.
_XML_BODIES = ("<function=", "<arg_key>")

HERMES = ToolSyntax(
    used_by=lambda template: (
        "<tool_call>" in template and not any(tag in template for tag in _XML_BODIES)
    ),
    opener="<tool_call>",
    closer="</tool_call>",
)
