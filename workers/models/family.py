"""A family turns ``config.json`` into layers. Free of torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardwell.workers.checkpoint.json_config import JsonConfig
from shardwell.workers.models.mtp import Mtp
from shardwell.workers.models.parts import Attention, LayerSpec
from shardwell.workers.models.rope_spec import with_rope

#: The ``rope_scaling`` setting, which replaces the checkpoint's own.
RopeScaling = Mapping[str, Any] | None


@dataclass(frozen=True)
class Scales:
    """What a model does to its embedding's rows and to its head's logits."""

    embedding: float = 1.0
    logits: float = 1.0
    logit_soft_cap: float = 0.0


@dataclass(frozen=True)
class Family:
    architecture: str
    model_type: str
    layers: Callable[[JsonConfig, RopeScaling], Sequence[LayerSpec]]
    #: What transformers assumes for keys that config.json leaves out, where Llama differs.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: Keys of this family's configs that leave the maths alone.
    inert: tuple[str, ...] = ()
    #: The architecture and model type of a checkpoint that has this as its ``text_config``.
    multimodal: tuple[str, str] | None = None
    scales: Callable[[JsonConfig], Scales] = lambda _: Scales()
    overflows_float16: bool = False
    #: Where its checkpoints keep their multi-token-prediction head, if they have one.
    mtp: Callable[[Sequence[LayerSpec]], Mtp] | None = None


def layer_types(
    config: JsonConfig,
    kinds: Sequence[str],
    default: Callable[[int], str],
    key: str = "layer_types",
) -> list[str]:
    """Each layer's entry in that list, or else what ``default`` gives for its index."""
    listed, count = config.items(key), config.count("num_hidden_layers")
    if any(kind not in kinds for kind in listed):
        config.unsupported(key)
    return listed[:count] + [default(index) for index in range(len(listed), count)]


def periodic(
    config: JsonConfig, full: LayerSpec, sliding: LayerSpec, period: int
) -> list[LayerSpec]:
    """The layers that ``layer_types`` lists, or else ``full`` as the last of every ``period``."""
    choices = {"full_attention": full, "sliding_attention": sliding}
    kinds = list(choices)
    listed = layer_types(config, kinds, lambda index: kinds[(index + 1) % period > 0])
    return [choices[kind] for kind in listed]


def rope_of_kind(
    config: JsonConfig, kind: str, theta: float, scaling: RopeScaling = None
) -> JsonConfig:
    """The config as if ``kind`` were its only kind of layer."""
    block = {"rope_theta": theta, **config.section("rope_parameters").section(kind).values}
    return with_rope(config, block | dict(scaling or {}))


def rotating_layers(config: JsonConfig) -> list[bool]:
    """Whether each layer has RoPE, which is what a 1 in ``no_rope_layers`` means."""
    listed, count = config.items("no_rope_layers"), config.count("num_hidden_layers")
    period = config.count("no_rope_layer_interval", 4)
    usual = [(index + 1) % period > 0 for index in range(len(listed), count)]
    return [bool(each) for each in listed[:count]] + usual


def windowed(config: JsonConfig, layer: LayerSpec, window: int, first: int = 0) -> list[LayerSpec]:
    """Copies of ``layer`` with a window: in those that the config lists, or else from ``first``."""
    assert isinstance(layer.mixer, Attention)
    choices = {
        "full_attention": layer,
        "sliding_attention": replace(layer, mixer=replace(layer.mixer, window=window)),
    }
    kinds = list(choices)
    return [choices[kind] for kind in layer_types(config, kinds, lambda i: kinds[i >= first])]
