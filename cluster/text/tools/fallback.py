"""Tools for a chat template that knows none: they go into plain messages, in Hermes syntax."""

import json
from typing import Any

from shardwell.cluster.text.tools.hermes import HERMES

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\n"
    "To call one, write:\n"
    '<tool_call>\n{{"name": <function name>, "arguments": <JSON object>}}\n</tool_call>'
)


def inline_tools(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], shows_system: bool
) -> list[dict[str, Any]]:
    inlined: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if after_result:  # templates may insist that roles alternate
                inlined[-1]["content"] += f"\n{result}"
            else:
                inlined.append({"role": "user", "content": result})
        elif message["role"] == "user" and after_result:
            inlined[-1]["content"] += f"\n\n{message['content']}"
        else:
            calls = [
                f"{HERMES.opener}\n{_dump(call['function'])}\n{HERMES.closer}"
                for call in message.get("tool_calls", [])
            ]
            content = "\n".join(filter(None, [message["content"], *calls]))
            inlined.append(message | {"content": content})
            inlined[-1].pop("tool_calls", None)
        after_result = message["role"] == "tool"
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
        user = next((message for message in inlined if message["role"] == "user"), None)
        if user is not None and not shows_system:
            user["content"] = f"{text}\n\n{user['content']}"
        elif inlined[0]["role"] == "system":
            inlined[0]["content"] += f"\n\n{text}"
        else:
            inlined.insert(0, {"role": "system", "content": text})
    return inlined


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
