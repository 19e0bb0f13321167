"""The one schema behind YAML keys, command-line flags and ``LLM(...)`` keywords."""

import logging
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from shardwell.cluster.config import vllm
from shardwell.cluster.config.api_keys import ApiKeys, check_named_keys
from shardwell.cluster.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS, parser_named
from shardwell.cluster.config.speculative import SpeculativeConfig
from shardwell.cluster.config.validation import Origin, SettingError, validate
from shardwell.cluster.config.values import (
    Adapters,
    Bytes,
    Count,
    Fraction,
    FreeForm,
    Gpus,
    Integer,
    Length,
    Names,
    RopeScaling,
    Text,
    Texts,
    spelt,
)
from shardwell.cluster.config.vllm_options import OPTIONS, POOLER_KEYS
from shardwell.cluster.config.watchdog import WatchdogSettings
from shardwell.cluster.protocol import SAMPLING_DEFAULTS
from shardwell.core.errors import ConfigError
from shardwell.workers.checkpoint.formats import requested_format
from shardwell.workers.models.rope_spec import check_scaling
from shardwell.workers.pooling.spec import Mode

log = logging.getLogger(__name__)

#: The newest file format that this release reads. A file that states none is format 1 for ever, so
#: a release that changes a key's meaning must raise this and convert older files on reading.
FORMAT_VERSION = 1

_STRICT = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

_DTYPES = spelt(bf16="bfloat16", fp16="float16", half="float16", fp32="float32", float="float32")
_CONVERSIONS = spelt(none="auto", reward="auto")
_ON_EVERY_HOST = r"[0.:]+|127\.[\d.]+|::1|localhost"
_KvCacheDType = Literal["auto", "fp8", "fp8_e5m2", "bfloat16", "float16", "float32"]


class PoolerConfig(BaseModel):
    """Replaces what the checkpoint says about its pooling."""

    model_config = _STRICT

    pooling_type: Annotated[Mode | None, spelt()] = Field(None, description="Which tokens count.")
    use_activation: bool | None = Field(
        None, description="Normalise embeddings, and turn scores into probabilities."
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_other_names(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {POOLER_KEYS.get(key, key): each for key, each in given.items() if each is not None}


def _key_from_environment() -> Any:
    return os.environ.get("SHARDWELL_API_KEY", "").strip() or None


class Settings(BaseModel):
    """A deployment as its user described it.

    None leaves the choice to ``deployment.resolve``.
    """

    model_config = _STRICT

    format_version: Integer = Field(1, ge=1, description="The file's format.")
    name: Text = Field("default", description="The deployment's name on the cluster.")

    model: Text = Field(min_length=1, description="A hub id or a folder.")
    served_model_name: Names | None = Field(
        None, description="The name that clients ask for, or several."
    )
    revision: Text | None = Field(None, description="The hub branch, tag or commit.")
    hub: Annotated[Literal["huggingface", "modelscope"], spelt(hf="huggingface")] = Field(
        "huggingface", description="Where hub ids are looked up."
    )
    tokenizer: Text | None = Field(None, description="Another hub id or folder for the tokenizer.")
    chat_template: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="A Jinja template, or a file that holds one."
    )
    default_chat_template_kwargs: FreeForm | None = Field(
        None, description="Variables of the chat template, where a request does not set them."
    )
    generation_config: Annotated[Literal["auto", "vllm"], spelt()] = Field(
        "auto", description="vllm ignores the checkpoint's sampling defaults."
    )
    override_generation_config: FreeForm | None = Field(
        None, description="Sampling defaults that replace the checkpoint's."
    )
    tool_call_parser: Annotated[str | None, spelt(auto=None)] = Field(
        None, description="The syntax of tool calls, if not the one that the template writes."
    )
    reasoning_parser: Annotated[str | None, spelt(auto=None)] = Field(
        None, description="The syntax of reasoning, if not the one that the template writes."
    )
    allow_special_tokens_in_messages: bool = Field(
        False, description="Read special tokens that a message spells as those tokens."
    )
    trust_remote_code: bool = Field(False, description="Let the tokenizer run its own code.")
    load_format: Annotated[Literal["auto", "dummy"], spelt(safetensors="auto")] = Field(
        "auto", description="dummy gives random weights."
    )
    seed: Integer = Field(0, ge=0, lt=2**63, description="The seed of dummy weights.")
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], _DTYPES] = Field(
        "auto", description="The type of weights and activations."
    )
    kv_cache_dtype: Annotated[_KvCacheDType, _DTYPES, spelt(fp8_e4m3="fp8")] = Field(
        "auto", description="fp8 halves the KV cache. auto is the same as dtype."
    )
    quantization: Annotated[str | None, spelt(none=None, auto=None)] = Field(
        None, description="int8 or fp8 quantises while loading; other formats are detected."
    )
    hf_overrides: FreeForm | None = Field(None, description="Changes to config.json.")
    runner: Annotated[Literal["auto", "generate", "pooling"], spelt()] = Field(
        "auto", description="generate gives only text, and pooling only embeddings or scores."
    )
    convert: Annotated[Literal["auto", "embed", "classify"], _CONVERSIONS] = Field(
        "auto", description="What a pooling model gives, if not what its checkpoint names."
    )
    pooler_config: PoolerConfig | None = Field(None, description="Changes to the pooling.")
    lora_modules: Adapters = Field({}, description="LoRA adapters, as NAME=PATH.")

    device: Annotated[Literal["auto", "cuda", "cpu"], spelt(gpu="cuda")] = Field(
        "auto", description="auto takes GPUs where there are any."
    )
    gpus: Gpus | None = Field(None, description="GPUs to use, by nvidia-smi index or UUID.")
    tensor_parallel_size: Integer | None = Field(None, ge=1, description="Ranks in each replica.")
    replicas: Integer = Field(1, ge=1, description="Copies of the model behind one endpoint.")

    max_model_len: Length | None = Field(
        None, description="The most tokens in a prompt plus its answer. auto: as many as fit."
    )
    rope_scaling: RopeScaling | None = Field(None, description="Replaces the model's RoPE scaling.")
    rope_scaling_policy: Annotated[Literal["always", "when_needed"], spelt()] = Field(
        "always", description="when_needed leaves short requests unscaled."
    )

    gpu_memory_utilization: Fraction = Field(
        0.9, gt=0, le=1, description="The share of each GPU's memory to use at most."
    )
    kv_cache_memory_bytes: Bytes | None = Field(
        None, gt=0, description="A fixed size for each rank's KV cache."
    )
    host_store_bytes: Bytes | None = Field(
        None, ge=0, description="Host memory for a replica's copy of its cache and weights, or 0."
    )
    max_num_seqs: Count = Field(256, ge=1, description="Requests that a replica runs at once.")
    max_num_batched_tokens: Count | None = Field(None, ge=1, description="Tokens in one step.")
    max_waiting_requests: Count = Field(
        4096, ge=0, description="Requests that may queue before more are refused."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of shared prefixes.")
    enforce_eager: bool = Field(False, description="Do without CUDA graphs.")
    speculative_config: SpeculativeConfig | None = Field(None, description="Speculative decoding.")

    host: Text = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: Integer = Field(8000, ge=0, le=65535, description="The port; 0 takes any free one.")
    gateways: Annotated[Literal["one", "each_host"], spelt()] = Field(
        "one", description="Serve HTTP beside the controller, or on each host of the cluster."
    )
    api_key: ApiKeys | None = Field(
        default_factory=_key_from_environment,
        validate_default=True,
        description="The key that clients must send, or several. Also SHARDWELL_API_KEY.",
    )
    allowed_origins: Texts = Field((), description="Web origins that may call the API, or *.")
    allowed_lora_paths: Texts = Field(
        (), description="Folders from which clients may load adapters over HTTP."
    )
    enable_log_requests: bool = Field(True, description="Log a line, with no text, per request.")
    otlp_traces_endpoint: Text | None = Field(
        None, min_length=1, description="The OpenTelemetry collector to send spans to."
    )
    reject_unknown_fields: bool = Field(
        False, description="Refuse a request that has an unknown field, rather than ignore it."
    )
    watchdog: WatchdogSettings = Field(
        WatchdogSettings.model_validate({}), description="Deadlines and limits of recovery."
    )

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Raises ``ConfigError``. A keyword that is None takes its default."""
        return cls.from_mapping(keywords, lambda path: "")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any], origin: Origin) -> Self:
        # First, because a newer file's other errors would only mislead.
        version = str(values.get("format_version")).partition(".")[0].strip()
        if version.isdecimal() and int(version) > FORMAT_VERSION:
            raise ConfigError(
                f"{origin(('format_version',))}format_version is {version}, but this Shardwell "
                f"reads formats up to {FORMAT_VERSION}. Upgrade Shardwell."
            )
        return cls._validate(vllm.translate(cls.respell(values, origin)), origin)

    @classmethod
    def respell(cls, values: Mapping[str, Any], origin: Origin) -> dict[str, Any]:
        switches = [name for name, field in cls.model_fields.items() if field.annotation is bool]
        return vllm.respell(values, switches, origin)

    @classmethod
    def _validate(cls, given: vllm.Translation, origin: Origin) -> Self:
        """One error names all that is refused, so that a launch line is mended in one go."""
        faults = [
            f"{origin((name,))}{name} is not supported. {advice}"
            for name, advice in given.refused.items()
        ]
        try:
            settings = validate(cls, given.ours, origin)
        except ConfigError as error:
            faults.append(str(error))
        if faults:
            raise ConfigError("\n".join(faults))
        if os.environ.get("VLLM_API_KEY") and not settings.api_key:
            log.warning("VLLM_API_KEY is not read. For a key, set SHARDWELL_API_KEY.")
        if given.unneeded:
            log.warning("%s", given.notice)
        return settings

    @property
    def model_names(self) -> tuple[str, ...]:
        """What clients may ask for. The first is the name in status and metrics."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    @property
    def num_pinned(self) -> int:
        """How many GPUs ``gpus`` lists."""
        if isinstance(self.gpus, dict):
            return sum(map(len, self.gpus.values()))
        return len(self.gpus or ())

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not (0 < len(name) <= 100 and all(each.isalnum() or each in "._-" for each in name)):
            raise ValueError("use up to 100 letters, digits, dots, dashes and underscores")
        return name

    @field_validator("chat_template", mode="before")
    @classmethod
    def _accept_a_path(cls, template: Any) -> Any:
        return os.fspath(template) if isinstance(template, os.PathLike) else template

    @field_validator("quantization", "rope_scaling")
    @classmethod
    def _check_as_the_loader_would(cls, value: Any, info: ValidationInfo) -> Any:
        """Loading the model checks these too, but cannot say which line they came from."""
        name = str(info.field_name)
        try:
            if value:
                (requested_format if name == "quantization" else check_scaling)(value)
        except ConfigError as error:
            raise SettingError(name, str(error).removeprefix(f"{name}: ")) from None
        return value

    @field_validator("override_generation_config")
    @classmethod
    def _check_generation_keys(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if unknown := sorted((given or {}).keys() - set(SAMPLING_DEFAULTS)):
            raise ValueError(f"it takes {', '.join(SAMPLING_DEFAULTS)}, not {unknown[0]}")
        for key, value in (given or {}).items():
            least = -1 if key == "top_k" else 0
            if value is not None and (type(value) not in (int, float) or value < least):
                raise ValueError(f"{key} must be a number of at least {least}")
        return given

    @field_validator("tool_call_parser")
    @classmethod
    def _check_tool_call_parser(cls, name: str | None) -> str | None:
        return parser_named(name, TOOL_CALL_PARSERS)

    @field_validator("reasoning_parser")
    @classmethod
    def _check_reasoning_parser(cls, name: str | None) -> str | None:
        return parser_named(name, REASONING_PARSERS)

    @field_validator("api_key")
    @classmethod
    def _check_key_names(cls, keys: Any) -> Any:
        if isinstance(keys, dict):
            blocks = WatchdogSettings, SpeculativeConfig, PoolerConfig
            nested = {name for block in blocks for name in block.model_fields}
            check_named_keys(keys, {*cls.model_fields, *nested, *OPTIONS})
        return keys

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+/?", each, re.ASCII) for each in origins):
            raise ValueError("write each as a scheme and a host, like https://example.com, or *")
        return tuple(each.rstrip("/").lower() for each in origins)

    @field_validator("allowed_lora_paths")
    @classmethod
    def _check_lora_paths(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        paths = tuple(map(os.path.expanduser, paths))
        if not all(map(os.path.isabs, paths)):
            raise ValueError("give each folder's whole path, which is the same on every host")
        return paths

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        ranks = self.tensor_parallel_size or 1
        if self.gpus and self.device == "cpu":
            raise SettingError("gpus", "it cannot be used with `device: cpu`; remove one of them")
        if self.gpus and self.num_pinned < ranks * self.replicas:
            raise SettingError(
                "gpus",
                f"it lists {self.num_pinned}, but {self.replicas} replica(s) of {ranks} rank(s) "
                f"need {ranks * self.replicas}. List each GPU by its index (it is not a count), or "
                "lower tensor_parallel_size or replicas",
            )
        if self.gateways == "each_host" and not re.fullmatch(_ON_EVERY_HOST, self.host):
            raise SettingError(
                "host",
                f"with `gateways: each_host` every host listens on it, and {self.host} is only "
                "one's. Use 0.0.0.0, :: or a loopback address",
            )
        if self.runner == "generate" and self.convert != "auto":
            raise SettingError("convert", "it cannot be used with `runner: generate`")
        for name in self.lora_modules.keys() & self.model_names:
            raise SettingError("lora_modules", f"{name!r} is the model's own name; choose another")
        return self
