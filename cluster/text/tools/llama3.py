"""Llama 3: ``{"name": ..., "parameters": {...}}``, sometimes after ``<|python_tag|>``."""

from shardwell.cluster.text.tools.syntax import ToolSyntax

LLAMA3 = ToolSyntax(
    used_by=lambda template: "<|start_header_id|>" in template and "parameters" in template,
    opener="<|python_tag|>",
    arguments_key="parameters",
    separator="; ",
    bare=True,
    one_call_per_message=True,
)
