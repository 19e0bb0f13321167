"""Scores a model with lm-evaluation-harness through Shardwell and through transformers.

    pip install 'lm-eval[api]' accelerate    # best in an environment of its own
    shardwell serve HuggingFaceTB/SmolLM2-135M-Instruct -tp 2 --dtype float32 &
    python scripts/benchmarks/lm_eval_parity.py

Exits with 1 unless the two agree on every sample. No data set is downloaded.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import yaml
from lm_eval.tasks import TaskManager

TOLERANCE = 0.01  # in the log-likelihood of a whole continuation or passage


def tasks() -> list[dict[str, Any]]:
    """One task for each kind of request that the harness makes."""
    data = yaml.safe_load(Path(__file__).with_name("lm_eval_task.yaml").read_bytes())

    def task(kind: str, docs: list[dict[str, Any]], metrics: list[str], **more: Any) -> Any:
        return {
            "task": kind,
            "output_type": kind,
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(docs)},
            "test_split": "test",
            "doc_to_text": "{{context}}",
            "metric_list": [{"metric": metric} for metric in metrics],
            **more,
        }

    questions = data["questions"]
    passages = [{"context": "", "text": text} for text in data["passages"]]
    return [
        task("multiple_choice", questions, ["acc"], doc_to_choice="choices", doc_to_target=0),
        task("loglikelihood_rolling", passages, ["bits_per_byte"], doc_to_target="text"),
        task(
            "generate_until",
            questions,
            ["exact_match"],
            doc_to_target=" {{choices[0]}}",
            generation_kwargs={"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        ),
    ]


def evaluate(backend: str, **model_args: Any) -> Any:
    return lm_eval.simple_evaluate(
        model=backend,
        model_args=model_args,
        tasks=tasks(),
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
        bootstrap_iters=0,
    )


def responses(results: Any, task: str) -> list[Any]:
    samples = sorted(results["samples"][task], key=lambda sample: sample["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    ours = evaluate("local-completions", model=args.model, base_url=f"{args.url}/v1/completions")
    theirs = evaluate("hf", pretrained=args.model, dtype="float32", device="cpu")

    print(f"{'':40}{'Shardwell':>12}{'transformers':>14}")
    for task, scores in ours["results"].items():
        for key in (key for key in scores if key.endswith(",none") and "stderr" not in key):
            name = f"{task} {key.removesuffix(',none')}"
            print(f"{name:40}{scores[key]:12.5f}{theirs['results'][task][key]:14.5f}")

    def pairs(task: str) -> list[tuple[Any, Any]]:
        return list(zip(responses(ours, task), responses(theirs, task), strict=True))

    choices, passages = pairs("multiple_choice"), pairs("loglikelihood_rolling")
    gaps = [abs(a[0] - b[0]) for a, b in choices] + [abs(a - b) for a, b in passages]
    exact = [(a[1], b[1]) for a, b in choices] + pairs("generate_until")
    different = [(a, b) for a, b in exact if a != b]
    print(f"Largest gap among {len(gaps)} log-likelihoods: {max(gaps):.1e}")
    print(f"Texts and is-greedy flags that differ: {len(different)} of {len(exact)}", *different)
    sys.exit(1 if different or max(gaps) > TOLERANCE else 0)


if __name__ == "__main__":
    main()
