"""Small random LoRA adapters, written by peft."""

import functools
import json
from pathlib import Path

from tests.support.checkpoints import scratch_folder


def tiny_adapter(base, *, seed=0, **lora_config) -> Path:
    """An adapter strong enough to change greedy output. ``base`` is an unquantised checkpoint."""
    return _write(str(base), seed, json.dumps(lora_config))


@functools.cache
def _write(base, seed, options):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | json.loads(options)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_pretrained(base)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.15)
            elif "lora_A" in name and not parameter.any():  # as MiCA starts
                parameter.normal_(std=0.05)
    folder = scratch_folder("adapter")
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def adapted_model(base, adapter):
    """peft's own model for the adapter."""
    import peft

    from tests.support.ranks import reference_model

    return peft.PeftModel.from_pretrained(reference_model(base), adapter).eval()
