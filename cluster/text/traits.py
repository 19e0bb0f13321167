"""What a chat template can show the model, found by rendering a sample conversation.

Its text cannot tell: GLM-4's has a variable named ``tools``, yet drops calls and their results.
"""

from dataclasses import dataclass
from typing import Any

_TOOL = {
    "name": "sample",
    "description": "sample-description",
    "parameters": {
        "type": "object",
        "properties": {"x": {"type": "string", "description": "x"}},
        "required": ["x"],
    },
}
_ID = "sample123"
_CALL = {"name": "sample", "arguments": {"x": "sample-argument"}}
_SYSTEM = {"role": "system", "content": "sample-system"}
_USER = {"role": "user", "content": "Hi"}
_TOOL_USE: list[dict[str, Any]] = [
    _USER,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "name": "sample", "tool_call_id": _ID, "content": "sample-result"},
]


@dataclass(frozen=True)
class Traits:
    tools: bool  # their definitions, calls and results alike
    system_message: bool


def traits_of(hf_tokenizer: Any, source: str) -> Traits:
    def render(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
        options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
        try:
            return str(hf_tokenizer.apply_chat_template(messages, tools=tools, **options))
        except Exception:  # how a template refuses a role
            return ""

    used = render(_TOOL_USE, [{"type": "function", "function": _TOOL}])
    return Traits(
        tools=all(f"sample-{part}" in used for part in ("description", "argument", "result")),
        system_message="sample-system" in render([_SYSTEM, _USER], None),
    )
