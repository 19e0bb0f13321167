"""The ``speculative_config`` block."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from shardwell.cluster.config.values import Integer, Text, spelt
from shardwell.core.errors import ConfigError
from shardwell.core.protocol import MAX_DRAFTS
from shardwell.workers.checkpoint.formats import requested_format


class SpeculativeConfig(BaseModel):
    """Drafts tokens, of which a step can then accept several."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    method: Annotated[Literal["ngram", "draft_model", "mtp"], spelt()] = Field(
        "ngram", description="How to draft."
    )
    model: Text | None = Field(None, min_length=1, description="The draft model's id or folder.")
    revision: Text | None = Field(None, description="Its hub branch, tag or commit.")
    quantization: Text | None = Field(None, description="Round its weights while loading.")
    num_speculative_tokens: Integer = Field(
        4, ge=1, le=MAX_DRAFTS, description="The longest draft."
    )
    prompt_lookup_min: Integer = Field(2, ge=1, description="The shortest run of tokens to match.")
    prompt_lookup_max: Integer = Field(4, ge=1, description="The longest run of tokens to match.")

    @model_validator(mode="before")
    @classmethod
    def _infer_the_method(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("model") and not given.get("method"):
            return {**given, "method": "draft_model"}
        return given

    @field_validator("quantization")
    @classmethod
    def _know_the_format(cls, name: str | None) -> str | None:
        try:
            if name:
                requested_format(name)
        except ConfigError as error:
            raise ValueError(str(error).removeprefix("quantization: ")) from None
        return name

    @model_validator(mode="after")
    def _match_the_method(self) -> Self:
        if self.method == "draft_model" and not self.model:
            raise ValueError("draft_model needs `model`: a smaller model with the same tokenizer")
        given = [key for key in ("model", "revision", "quantization") if getattr(self, key)]
        if given and self.method != "draft_model":
            raise ValueError(f"{given[0]} is a draft model's, and the method is {self.method}")
        return self

    @model_validator(mode="after")
    def _order_the_range(self) -> Self:
        low, high = self.prompt_lookup_min, self.prompt_lookup_max
        if low > high:
            if {"prompt_lookup_min", "prompt_lookup_max"} <= self.model_fields_set:
                raise ValueError(f"prompt_lookup_min ({low}) exceeds prompt_lookup_max ({high})")
            given = low if "prompt_lookup_min" in self.model_fields_set else high
            vars(self).update(prompt_lookup_min=given, prompt_lookup_max=given)
        return self
