import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwell.cluster.bench.client import Conversation
from shardwell.cluster.bench.errors import BenchError
from shardwell.cluster.bench.prompts import RandomPrompts, read_prompts

HELLO = {"role": "user", "content": "hello"}
REPLY = {"role": "assistant", "content": "hi"}
SHARE_GPT = [{"from": "human", "value": "hello"}, {"from": "gpt", "value": "hi"}]


@given(count=st.integers(1, 100), own=st.integers(2, 9), shared=st.integers(0, 9), rng=st.randoms())
def test_random_prompts_share_their_prefix_and_part_right_after_it(count, own, shared, rng):
    prompts = RandomPrompts(count, shared + own, shared).draw(rng, range(100, 110))
    assert {len(each) for each in prompts} == {shared + own}
    assert len({tuple(each[:shared]) for each in prompts}) == 1
    assert len({tuple(each[: shared + 2]) for each in prompts}) == count
    assert all(100 <= token < 110 for each in prompts for token in each)


def test_without_a_tokenizer_a_prompt_has_that_many_words():
    assert [len(each.split()) for each in RandomPrompts(2, 7).draw(random.Random(0), None)] == [
        7,
        7,
    ]


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.txt", "\ufeffone\r\n\r\ntwo é\r\n".encode(), ["one", "two é"]),
        ("a.txt", "one\ntwo".encode("utf-16"), ["one", "two"]),
        ("a.txt", b'[draft] one\n{two}\n"3"\n4', ["[draft] one", "{two}", '"3"', "4"]),
        ("a.jsonl", '{"prompt": "a\\nb\u2028"}\n\n{"text": "c"}\n"d"', ["a\nb\u2028", "c", "d"]),
        ("a.jsonl", "[1, 2]\n", [[1, 2]]),
        ("unnamed", '{"question": "a"}\n{"body": {"prompt": [1, 2]}}', ["a", [1, 2]]),
        ("a.jsonl", json.dumps({"messages": [HELLO, REPLY]}), [Conversation([HELLO])]),
        ("a.json", json.dumps([{"conversations": SHARE_GPT}], indent=2), [Conversation([HELLO])]),
        ("a.json", json.dumps(["a", "b"]), ["a", "b"]),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, name, data, expected):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3 is not valid JSON"),
        (b'{"prompt": "a"}\n{"prompt": "\\ud800"}', "line 2 is not valid JSON"),
        (b'{"prompt": "a"}\n{"answer": "b"}', "line 2 holds no prompt"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(BenchError, match=message):
        read_prompts(tmp_path / "a.jsonl")
