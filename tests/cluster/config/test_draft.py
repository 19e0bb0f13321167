"""What ``speculative_config`` resolves to, costs and refuses."""

import json
import shutil
from dataclasses import replace

import pytest

from shardwell.cluster.config import memory
from shardwell.cluster.config.deployment import resolve
from shardwell.cluster.config.files import load_settings
from shardwell.cluster.config.settings import Settings
from shardwell.cluster.control.changes import needs_new_workers
from shardwell.cluster.driver.engine_config import engine_config
from shardwell.core.errors import CheckpointError, ConfigError
from shardwell.workers.kernel_check.shapes import draft_shapes
from shardwell.workers.spec import read_spec
from tests.support.checkpoints import tiny_checkpoint
from tests.support.shapes import one_machine

NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


def solve(model, speculative_config=None, **keywords):
    given = {"model": model, "device": "cpu", "speculative_config": speculative_config}
    return resolve(Settings.from_keywords(**given, **keywords), one_machine(0))


def test_a_draft_model_is_planned_and_changes_the_workers_but_not_the_answers():
    model, small = tiny_checkpoint(), tiny_checkpoint(**NARROW)
    plain, alone, both = solve(model), solve(small), solve(model, {"model": small})
    [without], [own], [need] = (memory.needs(each.runner, 1) for each in (plain, alone, both))
    assert need.weights == without.weights + alone.runner.weight_bytes(own.shard)  # and one RoPE
    assert need.block_bytes >= without.block_bytes + own.block_bytes
    assert len(need.layout.groups) == 1
    assert engine_config(both).speculation.method == "draft_model"
    assert needs_new_workers(plain, both) and plain.model.weights == both.model.weights
    assert not needs_new_workers(both, solve(model, {"model": small, "num_speculative_tokens": 9}))


def test_a_files_draft_folder_is_relative_to_it_and_a_flags_is_not(tmp_path):
    (path := tmp_path / "a.yaml").write_text("model: m\nspeculative_config: {model: ./small}\n")
    for override, expected in ({}, str(tmp_path / "small")), ({"model": "./own"}, "./own"):
        given = {"speculative_config": {"num_speculative_tokens": 2} | override}
        assert load_settings(path, given).speculative_config.model == expected


def test_a_draft_model_with_other_ids_is_refused(tmp_path):
    small = shutil.copytree(tiny_checkpoint(**NARROW), tmp_path / "small")
    tokenizer = json.loads((small / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (small / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match=f"tokenizer is another: 'a' is id {vocab['a']} there"):
        solve(tiny_checkpoint(), {"model": small})


@pytest.mark.parametrize(
    ("family", "block", "problem"),
    [
        ("llama", {"method": "mtp"}, "not of LlamaForCausalLM"),
        ("qwen3_5_text", {"method": "mtp"}, "has no MTP head"),
        ("llama", {"method": "draft_model"}, "needs `model`"),
        ("llama", {"method": "ngram", "model": "small"}, "the method is ngram"),
        ("llama", {"model": "./absent"}, "The draft model of speculative_config: .*no folder"),
        ("llama", {"model": "small", "quantization": "int3"}, "int3 is not supported"),
    ],
)
def test_what_cannot_draft_is_named(family, block, problem):
    with pytest.raises((ConfigError, CheckpointError), match=problem):
        solve(tiny_checkpoint(family), block)


def test_a_draft_model_needs_attention_alone_and_a_head_for_each_rank():
    with pytest.raises(ConfigError, match="recurrent layers"):
        solve(tiny_checkpoint(), {"model": tiny_checkpoint("qwen3_5_text")})
    with pytest.raises(ConfigError, match="2 query heads, does not split across 3 ranks"):
        solve(tiny_checkpoint(), {"model": tiny_checkpoint(**NARROW)}, tensor_parallel_size=3)


def test_a_narrower_draft_layer_never_shares_a_page_with_the_models():
    """Both kinds of layer fit a page twice, and the model's last page has a lane to spare."""
    spec = read_spec(tiny_checkpoint())
    wide, half, narrow = (
        replace(spec.layers[0], mixer=replace(spec.attention, head_dim=size))
        for size in (64, 32, 24)
    )
    layout = replace(spec, layers=(wide, half, narrow)).cache_layout(1, "float32", 64, 64)
    assert len({(home.group, home.tensor) for home in layout.homes}) == 3


def test_a_drafts_share_counts_only_the_experts_that_a_token_reads():
    small = {"model": tiny_checkpoint(**NARROW)}
    few, many = (
        engine_config(solve(tiny_checkpoint("qwen3_moe", num_experts=count), small)).speculation
        for count in (4, 16)
    )
    assert many.draft_share == pytest.approx(few.draft_share, rel=0.05)


def test_a_draft_models_shapes_are_checked_on_a_card_too():
    runner = solve(tiny_checkpoint(), {"model": tiny_checkpoint(**NARROW)}).runner
    assert [scene.heads.num_heads for scene in draft_shapes(runner, 0, 2).attention] == [1]
    assert draft_shapes(solve(tiny_checkpoint()).runner, 0, 2) is None
