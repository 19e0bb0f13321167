"""The scheduler and real runners together, against transformers and peft, at several TP sizes."""

import copy
import re
import shutil

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file, save_file

from shardwell.cluster.engine.followers import Followers
from shardwell.cluster.engine.grammar import LlguidanceGrammar, load_vocabulary
from shardwell.cluster.engine.speculation import Speculation
from shardwell.cluster.protocol import Constraint
from shardwell.parallel.group import GroupError
from shardwell.workers.checkpoint.source import locate_adapter
from shardwell.workers.spec import read_spec
from tests.support.checkpoints import smol_folder, tiny_checkpoint
from tests.support.engines import (
    assert_matches,
    assert_scores,
    hf_logits,
    hf_model,
    local_engine,
    prompt_of,
    request,
    tokens_of,
)

SHAPES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"num_attention_heads": 14, "num_key_value_heads": 2},
    "qwen3": {},
}
each_size = pytest.mark.parametrize("size", [1, 2, 3])


@pytest.fixture(scope="module")
def followers():
    with Followers(2) as processes:
        yield processes


def assert_all_match(engine, model, requests):
    completions = engine.generate(requests)
    for asked, completion in zip(requests, completions, strict=True):
        assert_matches(model, asked, completion)
    return completions


def varied_requests():
    return [
        request(prompt_of(5), 24, temperature=1.0, seed=1),
        request(prompt_of(21), 24, temperature=1.0, seed=-(2**63), top_k=20, top_p=0.9),
        request(prompt_of(33), 24, temperature=0.7, seed=2**64 - 1, min_p=0.05, logprobs=1),
        request(prompt_of(17), 24, temperature=1.0, frequency_penalty=1.0, repetition_penalty=1.3),
        request(prompt_of(9), 24),
    ]


@each_size
@pytest.mark.parametrize("family", SHAPES)
def test_logprobs_match_transformers_however_the_work_is_scheduled(family, size, followers):
    folder = tiny_checkpoint(family, **SHAPES[family])
    model = hf_model(folder)
    requests = [
        request(prompt_of(1), 20, logprobs=0),
        request(prompt_of(16), 20),
        request(prompt_of(37), 20, logprobs=3, prompt_logprobs=2),
        request(prompt_of(19), 0, prompt_logprobs=0),
    ]
    with local_engine(folder, size, followers) as engine:
        for chunk in (1, 7, 16, 128):
            engine.reset(max_num_batched_tokens=chunk)
            assert_all_match(engine, model, requests)

        [hit] = assert_all_match(engine, model, [request([*prompt_of(37), 5], logprobs=3)])
        assert hit.cached_tokens == 32

        engine.reset(num_blocks=7)
        assert_all_match(engine, model, requests)
        assert engine.scheduler.counters.preemptions


@each_size
def test_smollm2_matches_transformers(size, followers):
    from transformers import AutoTokenizer

    folder = smol_folder()
    encode, model = AutoTokenizer.from_pretrained(folder).encode, hf_model(folder)
    story = encode("The lighthouse keeper climbed the stairs each night, and counted every step. ")
    requests = [
        request((story * 2)[:30], 5, logprobs=5, prompt_logprobs=1),
        request(encode("def fibonacci(n):\n    if n < 2:\n        return n")[:14], 5, logprobs=5),
    ]
    with local_engine(folder, size, followers) as engine:
        engine.reset(max_num_batched_tokens=19, num_blocks=4)
        assert_all_match(engine, model, requests)
        assert engine.scheduler.counters.preemptions
        engine.reset()
        engine.generate([request((story * 2)[:17], 1)])
        [hit] = assert_all_match(engine, model, [request((story * 2)[:20], 2, logprobs=5)])
        assert hit.cached_tokens == 16


@pytest.mark.parametrize(
    ("size", "transport"), [(1, "auto"), (2, "auto"), (3, "auto"), (2, "gloo")]
)
def test_seeded_tokens_do_not_depend_on_batch_chunks_preemption_or_ranks(
    size, transport, followers
):
    folder, requests = tiny_checkpoint(), varied_requests()
    with local_engine(folder, reference_kernels=True) as engine:
        alone = [tokens_of(engine, [asked])[0] for asked in requests]
    with local_engine(folder, size, followers, transport) as engine:
        assert tokens_of(engine, requests) == alone
        assert tokens_of(engine, requests, max_num_batched_tokens=6) == alone
        assert tokens_of(engine, requests, num_blocks=9) == alone
        assert engine.scheduler.counters.preemptions


def test_structured_output_survives_preemption():
    folder, pattern = tiny_checkpoint(), "[a-z]{30}[0-9]{30}"
    vocabulary = load_vocabulary(folder, read_spec(folder).vocab_size)
    form = Constraint(LLMatcher.grammar_from_regex(pattern))

    def answers(engine, **scheduler):
        engine.reset(**scheduler)
        asked = [request(prompt_of(20, seed), 80, temperature=1.0, seed=seed) for seed in range(3)]
        completions = [
            engine.submit(each, LlguidanceGrammar(vocabulary, form, ())) for each in asked
        ]
        engine.generate()
        return [vocabulary.decode_str(completion.tokens) for completion in completions]

    with local_engine(folder) as engine:
        undisturbed = answers(engine)
        assert answers(engine, num_blocks=8) == undisturbed
        assert engine.scheduler.counters.preemptions
    assert all(re.fullmatch(pattern, answer) for answer in undisturbed)


def test_structured_output_works_with_a_tokenizer_larger_than_its_model():
    folder = tiny_checkpoint()
    vocabulary = load_vocabulary(tiny_checkpoint(vocab_size=333), read_spec(folder).vocab_size)
    form = Constraint(LLMatcher.grammar_from_regex("[a-z]{9}"))
    grammar = LlguidanceGrammar(vocabulary, form, ())
    with local_engine(folder) as engine:
        completion = engine.submit(request(prompt_of(5), 20), grammar)
        engine.generate()
    assert re.fullmatch("[a-z]{9}", vocabulary.decode_str(completion.tokens))


@pytest.mark.parametrize("size", [1, 2])
def test_requests_resume_unchanged_in_each_new_group(size, followers):
    requests = varied_requests()
    with local_engine(tiny_checkpoint(), size, followers) as engine:
        undisturbed = tokens_of(engine, requests)
        engine.reset(max_num_batched_tokens=16)
        completions = [engine.submit(asked) for asked in requests]
        for steps in (2, 11, 13):
            assert all(engine.step() for _ in range(steps))
            engine.regroup()
        engine.generate()
    assert [completion.tokens for completion in completions] == undisturbed


def test_a_replayed_pass_reports_an_abort_as_the_groups_fault(followers):
    with local_engine(tiny_checkpoint(), 2, followers) as engine:
        completion = engine.submit(request(prompt_of(3), 40))
        assert all(engine.step() for _ in range(4))
        engine.pause()
        engine.abort_rank(1)
        with pytest.raises(GroupError):
            engine.runner.launch(engine.scheduler.schedule())
        engine.regroup()
        engine.generate()
        assert [completion.tokens] == tokens_of(engine, [request(prompt_of(3), 40)])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_changes_no_token(temperature, size, followers):
    # Leaning towards a few tokens makes the output repeat itself, so some guesses are right.
    lean = {"logit_bias": {20: 12.0, 21: 11.0}, "temperature": temperature}
    requests = [
        request([20, 21, 20, 20, 21] * 3, 60, **lean),
        request([20, 21] * 5, 60, seed=1, stop_token_ids=(21,), min_tokens=30, **lean),
        request(prompt_of(12) * 3, 60, temperature=temperature),
    ]
    with local_engine(tiny_checkpoint(), size, followers) as engine:
        plain = tokens_of(engine, requests)
        assert tokens_of(engine, requests, speculation=Speculation()) == plain
        counters = engine.scheduler.counters
        assert 0 < counters.accepted_draft_tokens < counters.draft_tokens


@pytest.mark.parametrize("size", [1, 2])
def test_rope_is_scaled_only_beyond_the_original_window(size, followers):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    folder = tiny_checkpoint(max_position_embeddings=32)
    unscaled = hf_model(folder)
    scaled = hf_model(tiny_checkpoint(max_position_embeddings=128, rope_scaling=yarn))
    settings = {"rope_scaling": yarn, "rope_when_needed": True, "max_model_len": 128}
    with local_engine(folder, size, followers, **settings) as engine:
        # They share a prefix, which the cache must not carry from one table to the other.
        for length, count in [(20, 4), (50, 4), (27, 12), (32, 3)]:
            prompt = prompt_of(50)[:length]
            [completion] = engine.generate([request(prompt, count, logprobs=3)])
            tokens = prompt + completion.tokens
            short, long = hf_logits(unscaled, tokens), hf_logits(scaled, tokens)
            assert (short - long).abs().max() > 0.1
            truth = torch.cat([short[:32], long[32:]])[length - 1 : -1]
            assert_scores(completion.logprobs, completion.tokens, truth)


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    """Token 7's embedding is NaN."""
    folder = shutil.copytree(tiny_checkpoint(), tmp_path_factory.mktemp("spoiled") / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "presence_penalty": 1.0}])
def test_nan_fails_its_request_alone_instead_of_repeating_token_0(
    spoiled, sampling, size, followers
):
    neighbour = request(prompt_of(6), 20)
    with local_engine(spoiled, size, followers) as engine:
        engine.reset(max_num_batched_tokens=16)
        good, *bad = engine.generate(
            [
                neighbour,
                request([*prompt_of(4), 7], **sampling),
                request([7, *prompt_of(60)], **sampling),  # in a chunk that samples nothing
                request(prompt_of(4), logit_bias={7: 100.0}, **sampling),  # only once it decodes
            ]
        )
    assert [completion.failure.kind for completion in bad] == ["non_finite"] * 3
    assert [completion.tokens for completion in bad] == [[], [], [7]]
    assert_matches(hf_model(tiny_checkpoint()), neighbour, good)


@pytest.mark.parametrize("size", [1, 2])
def test_a_request_after_a_nan_one_is_clean_in_the_same_blocks(spoiled, size, followers):
    with local_engine(spoiled, size, followers) as engine:
        engine.reset(num_blocks=4)
        [bad] = engine.generate([request([7] * 47, 1)])
        assert bad.failure
        later = [request(prompt_of(length), 6, logprobs=2) for length in (3, 18)]
        assert_all_match(engine, hf_model(tiny_checkpoint()), later)


@pytest.mark.parametrize("known", [290, 90])  # with 90, two ranks hold no known id at all
def test_ids_that_the_tokenizer_lacks_are_never_sampled(known, followers):
    folder, unused = tiny_checkpoint(), tuple(range(0, 90, 2))
    allowed = sorted(set(range(known)) - set(unused))
    with local_engine(folder, 3, followers, num_token_ids=known, unused_token_ids=unused) as engine:
        [greedy] = tokens_of(engine, [request(prompt_of(5), 30)])
        lure = {300: 100.0, 2: 100.0}
        [hot] = engine.generate([request([5], 30, temperature=5.0, logit_bias=lure, logprobs=301)])
    logits = hf_logits(hf_model(folder), prompt_of(5) + greedy)[4:-1]
    assert greedy == [allowed[index] for index in logits[:, allowed].argmax(1)]
    assert set(hot.tokens) <= set(allowed)
    assert sorted(hot.logprobs[0].top_ids) == allowed


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """Two adapters of unlike rank, each with the peft model that it should equal."""
    import peft

    pairs = []
    for rank, targets in [(4, ["q_proj", "v_proj"]), (20, "all-linear")]:
        torch.manual_seed(rank)
        config = peft.LoraConfig(r=rank, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(copy.deepcopy(hf_model(tiny_checkpoint())), config).eval()
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        pairs.append((locate_adapter(f"r{rank}", str(folder), read_spec(tiny_checkpoint())), model))
    return pairs


@each_size
def test_adapters_and_the_base_share_a_batch_and_survive_a_reload(adapted, size, followers):
    (first, first_model), (second, second_model) = adapted
    models = {None: hf_model(tiny_checkpoint()), first.digest: first_model}
    models[second.digest] = second_model
    requests = [request(prompt_of(20), 12, digest, logprobs=2) for digest in models]
    with local_engine(tiny_checkpoint(), size, followers) as engine:
        engine.set_adapters([first, second])
        completions = [engine.submit(asked) for asked in requests]
        assert all(engine.step() for _ in range(4))
        engine.set_adapters([second, first])
        engine.generate()
    assert len({tuple(completion.tokens) for completion in completions}) == 3
    for asked, completion in zip(requests, completions, strict=True):
        assert_matches(models[asked.adapter], asked, completion)
