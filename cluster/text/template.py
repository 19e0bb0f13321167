"""Renders a conversation, and reads from the template how the model thinks and calls tools."""

import inspect
from dataclasses import dataclass
from typing import Any

import msgspec

from shardwell.cluster.text import reasoning
from shardwell.cluster.text.chat import Chat, Message, PastCall
from shardwell.cluster.text.reasoning import Thinking
from shardwell.cluster.text.tokenizer import Tokenizer
from shardwell.cluster.text.tools import HERMES, LLAMA3, ToolSyntax, syntax_of
from shardwell.cluster.text.tools.fallback import inline_tools
from shardwell.cluster.text.traits import Traits, traits_of
from shardwell.cluster.text.validation import invalid


@dataclass(frozen=True)
class Rendered:
    text: str
    thinking: Thinking
    syntax: ToolSyntax | None  # None if no tool is on offer


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None) -> None:
        self._hf = tokenizer.hf
        self._override = override
        self._traits: dict[str, Traits] = {}  # a tokenizer may have a second template for tools
        arguments = inspect.signature(self._hf.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - {"documents"}

    def render(self, chat: Chat) -> Rendered:
        tools = [{"type": "function", "function": msgspec.to_builtins(f)} for f in chat.offered]
        source = self._source(tools)
        messages = [_plain(message, i, source) for i, message in enumerate(chat.messages)]
        syntax: ToolSyntax | None = HERMES
        if (traits := self._traits.get(source)) is None:
            traits = self._traits[source] = traits_of(self._hf, source)
        if traits.tools:
            syntax = syntax_of(source)
            if syntax is not None and syntax.one_call_per_message:
                messages = [part for message in messages for part in _single_calls(message)]
        else:
            messages, tools = inline_tools(messages, tools, traits.system_message), []
        if tools and syntax is None:
            if not chat.must_call:
                raise invalid(
                    "tool_choice",
                    "'auto' needs a chat template with Hermes/Qwen or Llama 3 tool calls. "
                    "Use 'required' or name a function.",
                )
            syntax = LLAMA3  # bare JSON, to which the grammar holds any model

        continues = chat.continue_final_message
        if continues and chat.add_generation_prompt:
            raise invalid("continue_final_message", "it excludes `add_generation_prompt`.")
        variables = self._variables(chat, source)
        try:
            text = self._hf.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=chat.add_generation_prompt is not False and not continues,
                continue_final_message=continues,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            problem = f"the model's chat template refused them: {str(error)[:500]}"
            raise invalid("messages", problem) from None
        started = messages[-1]["content"] if continues else ""
        return Rendered(text, _thinking(source, text, started), syntax if chat.offered else None)

    def _source(self, tools: list[dict[str, Any]]) -> str:
        try:
            return self._override or str(self._hf.get_chat_template(tools=tools or None))
        except ValueError:
            raise invalid(
                "messages",
                "this model has no chat template. Send a plain prompt, or set `chat_template` "
                "in the deployment's settings.",
            ) from None

    def _variables(self, chat: Chat, source: str) -> dict[str, Any]:
        variables = dict(chat.chat_template_kwargs or {})
        if reserved := sorted(variables.keys() & self._reserved):
            raise invalid("chat_template_kwargs", f"{reserved[0]!r} cannot be set here.")
        effort = chat.reasoning_effort
        if effort is None:
            return variables
        if "reasoning_effort" in source:
            return {"reasoning_effort": effort} | variables
        if "enable_thinking" in source:
            return {"enable_thinking": effort != "none"} | variables
        if effort != "none" or reasoning.CLOSE in source or reasoning.OPEN in source:
            raise invalid("reasoning_effort", "this model's chat template has no such control.")
        return variables


def _thinking(source: str, prompt: str, started: str) -> Thinking:
    """``started`` is the part of the answer that the prompt already holds."""
    if reasoning.OPEN not in source and reasoning.CLOSE not in source:
        return Thinking.NEVER
    # Only the end of the prompt counts: a user may well write the tags in a question.
    end = prompt.rstrip()
    if end.endswith(reasoning.OPEN) or (
        started.lstrip().startswith(reasoning.OPEN) and reasoning.CLOSE not in started
    ):
        return Thinking.OPENED
    return Thinking.NEVER if started or end.endswith(reasoning.CLOSE) else Thinking.MAYBE


def _plain(message: Message, index: int, source: str) -> dict[str, Any]:
    """The message as templates expect it: text content, and arguments as objects."""
    field = f"messages[{index}]"
    role = message.role
    if role == "developer" and "developer" not in source:
        role = "system"
    if message.content is None and role != "assistant":
        raise invalid(f"{field}.content", f"a {message.role} message needs content.")
    thought = message.reasoning_content or message.reasoning
    calls = [
        _plain_call(call, f"{field}.tool_calls[{i}].function.arguments")
        for i, call in enumerate(message.tool_calls or [])
    ]
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
        "reasoning": thought,
        "reasoning_content": thought,
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": role, "content": _text(message, f"{field}.content"), **present}


def _single_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", [])] or [message]


def _text(message: Message, field: str) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    texts = []
    for i, part in enumerate(message.content):
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise invalid(f"{field}[{i}].type", f"only text is supported, not {part.type[:40]!r}.")
        text = part.refusal if part.type == "refusal" else part.text
        if text is None:
            raise invalid(f"{field}[{i}].text", "a text part needs text.")
        texts.append(text)
    return "\n".join(texts)


def _plain_call(call: PastCall, field: str) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (ValueError, RecursionError) as error:
            raise invalid(field, f"not valid JSON: {error}.") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}
