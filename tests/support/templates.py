"""Chat templates that behave like those of Qwen, QwQ and Llama 3, and tokenizers to match."""

import json
from functools import cache

from shardwell.workers.checkpoint.source import Source, fetch_metadata
from tests.support.checkpoints import scratch_folder
from tests.support.scripted import smol_model

_CHATML = """
{%- if tools %}<|im_start|>system
Call these inside <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content PAST }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
START{% endif %}"""
_FORGETS_THOUGHTS = "| replace('</think>', '')"

QWEN = _CHATML.replace("PAST", "").replace("START", "")
QWQ = _CHATML.replace("PAST", _FORGETS_THOUGHTS).replace("START", "<think>\n")
QWEN3 = _CHATML.replace("PAST", _FORGETS_THOUGHTS).replace(
    "START", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
LLAMA3 = """{{ bos_token }}
{%- if tools %}Reply with {"name": ..., "parameters": ...} to call: {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}
{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}
{% elif 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}
{% else %}{{ m.content }}{% endif %}<|eot_id|>
{%- endfor %}<|start_header_id|>assistant
"""
# Like GLM-4's two: tools as a message's key, or listed with no place for calls and results.
GLM = """{% for m in messages %}{% set tools = m['tools'] %}{% for t in tools %}{{ t }}{% endfor %}
{{- m.content }}{% endfor %}"""
GLM_0414 = "{{ tools }}{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
# Like the first of Phi-3 and of Mistral.
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
ALTERNATES = """{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/City"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"City": {"enum": ["Oslo", "東京"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@cache
def marked_source(special):
    """SmolLM2's tokenizer with the markers as tokens of their own, as Qwen's has them."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(fetch_metadata(smol_model().tokenizer))
    tokenizer.add_tokens(MARKERS, special_tokens=special)
    return _saved(tokenizer)


@cache
def sentencepiece_source():
    """Like Llama 2's: a BOS, a dummy first space, and bytes for what the vocabulary lacks."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("▁", "a"), ("日", "本")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz.é日本", *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    rust = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    rust.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    rust.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    rust.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    rust.enable_truncation(8)  # as fine-tuning leaves it
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    source = _saved(PreTrainedTokenizerFast(tokenizer_object=rust, **names))
    generation = {"eos_token_id": [2, 7], "temperature": 0.6, "top_k": 20, "max_new_tokens": 99}
    (fetch_metadata(source) / "generation_config.json").write_text(json.dumps(generation))
    return source


def _saved(tokenizer):
    folder = scratch_folder("tokenizer")
    tokenizer.save_pretrained(folder)
    return Source(str(folder))
