"""Launch lines and files as vLLM takes them."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from shardwell.cluster.cli.main import app
from shardwell.cluster.config import vllm_options
from shardwell.cluster.config.deployment import resolve
from shardwell.cluster.config.files import load_settings
from shardwell.cluster.config.flags import command_class, with_settings_flags
from shardwell.cluster.config.settings import Settings
from shardwell.cluster.control.changes import needs_new_workers, with_kept_length
from shardwell.core.errors import ConfigError
from tests.support.gpus import FakeGpus
from tests.support.shapes import card, cluster, host, model_folder, one_machine

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch, tmp_path):
    FakeGpus(tmp_path, 0).install(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def read(line):
    found = []

    @with_settings_flags
    def command(model: str, overrides: dict, dry_run: bool = False):
        found.append(load_settings(model, overrides))

    one = typer.Typer()
    one.command(cls=command_class(command))(command)
    result = CliRunner().invoke(one, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return found[0]


def planned(line):
    words = ["plan", *shlex.split(line), "--json"]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def test_a_line_from_an_old_vllm_is_planned_with_one_notice(tmp_path, caplog):
    model = model_folder(tmp_path, "Qwen/Qwen1.5-32B-Chat-GPTQ-Int4")
    plan = planned(
        f"--model {model} --quantization gptq --max-model-len 16384 --tensor-parallel-size 2 "
        "--enforce-eager --engine-use-ray --worker-use-ray --gpu-memory 24GiB"
    )
    assert (plan["fits"], plan["tensor_parallel_size"], plan["max_model_len"]) == (True, 2, 16384)
    assert caplog.messages == [
        "Not needed here, and ignored: engine_use_ray, worker_use_ray "
        "(Shardwell always runs on Ray)."
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m", {}),
        ("m --enable-auto-tool-choice --enable-lora --enable-chunked-prefill False", {}),
        ("--enable-lora m --distributed-executor-backend ray --pipeline-parallel-size 1", {}),
        ("--block-size 32 --swap-space=4 m -O3 -cc.cudagraph_mode=NONE ' '", {}),
        ("m --cpu-offload-gb 0 --no-enable-sleep-mode", {}),
        ("m --kv-cache-dtype auto", {"kv_cache_dtype": "auto"}),
        ("m --kv-cache-dtype fp8_e4m3 --calculate-kv-scales", {"kv_cache_dtype": "fp8"}),
        ("""m --limit-mm-per-prompt '{"image": 0}' --load-format mistral""", {}),
        ("m --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0", {}),
        ("m --data-parallel-size 2 --tp 4", {"replicas": 2, "tensor_parallel_size": 4}),
        ("-dp 2 m -tp=4 -ep", {"replicas": 2, "tensor_parallel_size": 4}),
        ("m --max_num_seqs=8 --tensor-parallel 2", {"max_num_seqs": 8, "tensor_parallel_size": 2}),
        ("m --enable_prefix_caching false", {"enable_prefix_caching": False}),
        ("m --no-enforce-eager=false", {"enforce_eager": True}),
        ("m --disable-log-requests --disable-uvicorn-access-log", {"enable_log_requests": False}),
        ("m -qint8", {"quantization": "int8"}),
        ("m --max-model-len -1", {"max_model_len": "auto"}),
        ("m --served-model-name a b --port 1", {"served_model_name": ["a", "b"], "port": 1}),
        ("m --lora-modules a=x/a b=x/b", {"lora_modules": {"a": "x/a", "b": "x/b"}}),
        ("--lora-modules a=x/a m", {"lora_modules": {"a": "x/a"}}),
        ("--api-key 1234 m", {"api_key": "1234"}),
        ("m --api-key=--port", {"api_key": "--port"}),
        ("--cuda-graph-sizes 1 2 4 --swap-space 4 m", {}),
        ("--calculate-kv-scales m --enable-dbo --disable-mm-preprocessor-cache", {}),
        ("--fully-sharded-loras m", {}),
        ("--allow-credentials m", {}),
        ("--api-key.ana one m", {"api_key": {"ana": "one"}}),
        ("--api-key one m", {"api_key": "one"}),
        ("m --api-key -x_y two --api-key three", {"api_key": ["-x_y", "two", "three"]}),
        ("m --rope-theta 1e6", {"hf_overrides": {"rope_theta": 1e6}}),
        (
            "m --hf-overrides.text_config.sliding_window 64 --hf-overrides.use_cache=false",
            {"hf_overrides": {"text_config": {"sliding_window": 64}, "use_cache": False}},
        ),
        (
            "m --default-chat-template-kwargs '{enable_thinking: false}'",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "m --speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 3",
            {"speculative_config": {"num_speculative_tokens": 5, "prompt_lookup_max": 3}},
        ),
        (
            "m --speculative-model small --num-speculative-tokens 5",
            {"speculative_config": {"model": "small", "num_speculative_tokens": 5}},
        ),
        (
            "m -sc '{method: qwen3_next_mtp, model: m, draft_tensor_parallel_size: 1}'",
            {"speculative_config": {"method": "mtp"}},
        ),
    ],
)
def test_a_line_means_these_settings(line, expected):
    assert read(line) == Settings.from_keywords(model="m", **expected)


def test_a_config_file_lies_under_the_flags_whatever_the_spelling(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text(
        "model: in/file\nno-enable-prefix-caching: true\ndata-parallel-size: 2\n"
        "async-scheduling: true\nserved-model-name: [a, b]\n"
        "default-chat-template-kwargs: {enable_thinking: false, Tone: 'no', depth: 2}\n"
    )
    settings = read(f"--config {path}")
    assert (settings.model, settings.replicas, settings.model_names) == ("in/file", 2, ("a", "b"))
    assert not settings.enable_prefix_caching
    variables = {"enable_thinking": False, "Tone": "no", "depth": 2}
    assert settings.default_chat_template_kwargs == variables
    settings = read(f"m --config {path} --enable-prefix-caching --replicas 3")
    assert (settings.model, settings.replicas, settings.enable_prefix_caching) == ("m", 3, True)
    # The file must not be taken for a second key.
    assert read(f"--api-key k {path} --model m").api_key.get_secret_value() == "k"


def test_the_argument_may_follow_a_list(tmp_path):
    (path := tmp_path / "conf").write_text("model: m\nport: 1\n")
    expected = Settings.from_keywords(model="org/n", port=1, api_key="k")
    assert read(f"--api-key k {path} --model org/n") == expected
    expected = Settings.from_keywords(model="org/m", api_key=["a", "b"])
    assert read("--api-key a b org/m") == read("--model org/m --api-key a b") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --api-key --port 8000", "--api-key needs a value"),
        ("m --api-key --dry-run", "--api-key needs a value"),
        ("m --api-key.ana --port 8000", "--api-key needs a value"),
        ("m --served-model-name -tp 2", "--served-model-name needs a value"),
        ("m --api-key --prot hunter2", "part of another option"),
        ("m --api-key hunter2 \u2014dry-run", "typographic dash"),
        ("m --served-model-name a \u2013dry-run", "typographic dash"),
        ("m --api-key hunter2 dry-run", "part of another option"),
        ("m --api-key hunter2 d.yaml", "a model or a file"),
        ("m --api-key k -hunter2", "--api-key=KEY"),
        ("m --api-key=k hunter2", "2 words follow no flag"),
        ("--api-key k hunter2 --served-model-name a org/m", "cannot be told"),
        ("--served-model-name a b --api-key hunter2 org/m", "cannot be told"),
        ("--api-key k l hunter2", "cannot be told"),
        ("--cuda-graph-sizes 1 2", "cannot be told"),
    ],
)
def test_a_stray_word_becomes_neither_a_key_nor_the_model(line, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read(line)
    assert "hunter2" not in str(caught.value)


def test_dotted_and_renamed_flags_keep_the_files_other_keys(tmp_path):
    (path := tmp_path / "d.yaml").write_text(
        "model: m\nhf_overrides: {x: 1, text_config: {a: 1}}\nlora_modules: [a=./a]\n"
        "api_key: {ana: one, ops: {key: two, max-concurrent-requests: 2}}\n"
    )
    settings = read(
        f"{path} --rope-theta 1e6 --hf-overrides.text_config.b 2 --lora-modules.b org/b "
        "--api-key.bo three --api-key.ops four --api-key.ana.admin true"
    )
    assert settings.hf_overrides == {"x": 1, "text_config": {"a": 1, "b": 2}, "rope_theta": 1e6}
    assert settings.lora_modules == {"a": str(tmp_path / "a"), "b": "org/b"}
    keys = {
        "ana": {"key": "one", "admin": True},
        "ops": {"key": "four", "max_concurrent_requests": 2},
        "bo": "three",
    }
    assert settings.api_key == Settings.from_keywords(model="m", api_key=keys).api_key
    assert read(f"{path} --rope-theta 5").hf_overrides["x"] == 1
    assert read(f"{path} --hf-overrides '{{y: 1}}'").hf_overrides == {"y": 1}
    path.write_text("model: m\napi_key: one\n")
    assert list(read(f"{path} --api-key.bo two").api_key) == ["default", "bo"]


def test_all_that_is_refused_is_in_one_message(caplog):
    with pytest.raises(ConfigError) as caught:
        read(
            "m --enable-lora -pp 2 --kv-cache-dtype int2 --hf-token hunter2 --dtype int4 "
            """--quantization bitsandbytes --speculative-config '{"method": "eagle3"}' """
            "--limit-mm-per-prompt image=2 --enable-telepathy --max-model-length 9 --dry-rum"
        )
    lines = {line.split()[0].strip(":"): line for line in str(caught.value).splitlines()}
    advice = {
        "pipeline_parallel_size": "tensor_parallel_size",
        "kv_cache_dtype": "fp8",
        "hf_token": "HF_TOKEN",
        "dtype": "bfloat16",
        "quantization": "int8",
        "speculative_config": "ngram",
        "limit_mm_per_prompt": "Only text",
        "dry_rum": "Did you mean --dry-run?",
        "enable_telepathy": "Remove it",
        "max_model_length": "Did you mean max_model_len?",
    }
    assert lines.keys() == advice.keys() and all(advice[name] in lines[name] for name in advice)
    assert "hunter2" not in str(caught.value) and not caplog.messages


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m --port", "--port needs a value"),
        ("--config", "--config needs a value"),
        ("m --enforce-eager=maybe", "true or false"),
        ("m --dry-rum", "Did you mean --dry-run"),
        ("m --hf-overrides.a 1 --hf-overrides.a.b 2", "no block"),
        ("m --served-model-name a b --lora-modules b=x", "'b' is the model's own name"),
    ],
)
def test_a_slip_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


def test_keywords_carry_over_too():
    given = {"enable_lora": True, "max_lora_rank": 64, "swap_space": 4, "task": "generate"}
    meant = Settings.from_keywords(model="m", runner="generate")
    assert Settings.from_keywords(model="m", **given) == meant


def test_vllms_key_is_not_dropped_in_silence(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    read("m --api-key other")
    assert not caplog.text
    read("m")
    assert "SHARDWELL_API_KEY" in caplog.text and "hunter2" not in caplog.text


def test_the_manual_has_every_option_and_none_is_a_setting():
    manual = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    listed = {name.replace("-", "_") for name in re.findall(r"`--([\w-]+)", manual)}
    assert vllm_options.OPTIONS - listed == set()
    assert not vllm_options.OPTIONS & Settings.model_fields.keys()


@pytest.fixture
def solve(tmp_path):
    def solve(inventory=None, config=None, **keywords):
        folder = model_folder(tmp_path, **(config or {}))
        settings = Settings.from_keywords(model=folder, load_format="dummy", **keywords)
        return resolve(settings, inventory or one_machine(8))

    return solve


def test_auto_is_the_longest_context_that_fits(tmp_path):
    line = f"{model_folder(tmp_path)} -tp 1 --gpu-memory 80GiB --max-model-len"
    length = planned(f"{line} auto")["max_model_len"]
    assert planned(f"{line} {length}")["fits"] and not planned(f"{line} {length + 256}")["fits"]
    assert planned(f"{line} auto -tp 2")["max_model_len"] == 40960
    assert planned(f"{line} auto --kv-cache-memory-bytes 1030MiB")["max_model_len"] == 4096
    assert planned(f"{line} auto --gpu-memory 8GiB")["fits"] is False


def test_an_update_keeps_the_length_that_auto_chose(solve):
    def on(gib, **keywords):
        return solve(cluster(host("box", [card(0, gib)])), max_model_len="auto", **keywords)

    running, later = on(80), on(81)
    assert running.runner.max_model_len < later.runner.max_model_len
    assert not needs_new_workers(running, with_kept_length(later, running))
    other = on(81, max_num_seqs=8)
    assert with_kept_length(other, running) == other


def test_overrides_reach_the_workers_and_the_fingerprint(solve):
    plain, changed = solve(), solve(hf_overrides={"num_hidden_layers": 2, "rope_theta": 5e5})
    assert (changed.runner.spec.num_layers, changed.runner.spec.rope.theta) == (2, 5e5)
    assert changed.model.weights != plain.model.weights
    assert any("num_layres" in each for each in solve(hf_overrides={"num_layres": 2}).notices)


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN, "max_position_embeddings": 131072},
        {"rope_parameters": YARN},
        {"text_config": {"rope_parameters": YARN}},
    ],
)
def test_a_rope_override_is_the_rope_scaling_setting(solve, overrides):
    config = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    runner = solve(config=config, hf_overrides=overrides).runner
    assert runner == solve(config=config, rope_scaling=YARN).runner
    assert (runner.max_model_len, runner.spec.rope.theta) == (131072, 1e6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"hf_overrides": {"max_position_embeddings": 65536}}, "covers 40,960"),
        (
            {"hf_overrides": {"max_position_embeddings": 65536}, "max_model_len": 65536},
            "covers 40,960",
        ),
        ({"hf_overrides": {"original_max_position_embeddings": 65536}}, "not supported"),
        ({"hf_overrides": {"rope_scaling": None}, "rope_scaling": YARN}, "Keep one"),
    ],
)
def test_an_override_does_not_stretch_a_model(solve, keywords, message):
    with pytest.raises(ConfigError, match=message):
        solve(**keywords)


def test_names_and_defaults_reach_the_clients(solve):
    model = solve(
        served_model_name=["a", "b"],
        default_chat_template_kwargs={"enable_thinking": False},
        generation_config="vllm",
        override_generation_config={"top_k": 5},
    ).model
    assert (model.name, model.aliases) == ("a", ("b",))
    assert model.template_defaults == {"enable_thinking": False}
    assert (model.generation_overrides["top_k"], model.generation_overrides["top_p"]) == (5, None)
