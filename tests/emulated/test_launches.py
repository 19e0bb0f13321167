"""How much the host launches for a step, and that the device never has to wait for it."""

from collections import Counter

import pytest

from tests.support.emulated import call, machine, one_layer
from tests.support.emulator import CHECKOUT

ATTENTION = {"split_attention": 1, "merge_parts": 1, "tiled_attention": 1}


@pytest.fixture(scope="module")
def counts():
    env = machine(1, 24, dry=True)[1]
    env["PYTHONPATH"] += f":{CHECKOUT / 'scripts' / 'benchmarks'}"
    return call("gpu_launches:count_all", env=env).values()


def test_a_layer_of_a_mixed_step_is_one_graph_and_attention(counts):
    for layer in (each["layer"] for each in counts):
        assert layer["mixed, graphs"] == {"graph": 1, **ATTENTION}
        assert layer["mixed, eager"].total() >= 11
        assert not layer["decodes, graphs"]


def test_sampling_searches_only_for_the_filters_in_use(counts):
    for tails in (each["after the head"] for each in counts):
        check, draw = ["_part_maxima", "_best_tokens"], ["_part_maxima", "_draw", "_pick"]
        assert tails["no filter"] == [*check, *draw, "aten::index_copy_", "_flag_rows"]
        assert [Counter(tail)["_search"] for tail in tails.values()] == [0, 0, 8, 16]


def test_under_a_grammar_each_pass_is_queued_before_the_last_one_has_run():
    env = machine(1)[1] | {"SHARDWELL_CHECK_KERNELS": "0"}
    function = "tests.support.gpu_scenes:steps_held_until_the_next_is_queued"
    tokens, released = call(function, one_layer(), 5, env=env)
    assert [token % 2 for token in tokens] == [0, 1, 0, 1, 0]
    assert released == [True] * 5
