"""Two ranks: over NCCL on two cards, else over gloo on one. Then a recovery from a silent peer."""

import threading
import time
from collections.abc import Iterator

import torch

from gpu_checks.findings import Finding
from gpu_checks.rig import Rig
from gpu_checks.sample_model import SampleModel
from shardwell.cluster.engine.local import LocalEngine
from shardwell.parallel.group import GroupError
from shardwell.parallel.rendezvous import Transport

SILENCE_S = 0.3


def run(rig: Rig) -> Iterator[Finding]:
    transport: Transport = "nccl" if not rig.tiny and torch.cuda.device_count() > 1 else "gloo"
    model = SampleModel(rig)
    with LocalEngine(model.config(), 2, transport=transport) as engine:
        name = f"TP=2 over {transport}"
        yield rig.attempt(name, lambda: model.verify(engine.generate(model.requests)))
        yield rig.attempt(f"{name}: abort a wait, re-form, resume", _recover, engine, model)


def _recover(engine: LocalEngine, model: SampleModel) -> str:
    engine.reset()
    completions = [engine.submit(request) for request in model.requests]
    for _ in range(6):
        engine.step()
    step = engine.scheduler.schedule()
    assert step is not None
    start = time.perf_counter()
    threading.Timer(SILENCE_S, engine.group.abort).start()
    try:
        engine.runner.launch(step).result()  # rank 1 is not told, so this waits for it
    except GroupError:
        pass
    else:
        raise AssertionError("a step finished without its peer")
    engine.regroup()
    seconds = time.perf_counter() - start - SILENCE_S
    engine.generate()
    return f"ready again in {seconds:.2f} s; {model.verify(completions)}"
