"""Errors that a running deployment or a request to it can end with."""

from shardwell.workers.errors import ShardwellError


class DeploymentError(ShardwellError):
    """The deployment could not start, cannot be found, was closed, or has given up."""


class InvalidRequestError(ShardwellError):
    """The request is at fault, and sending it again will not help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnknownModelError(InvalidRequestError):
    """The request names neither the served model nor one of its adapters."""


class OverloadedError(ShardwellError):
    """The queue is full. Try again shortly."""


class GenerationError(ShardwellError):
    """The request was accepted and then failed alone; its neighbours went on."""


class ModelChangedError(GenerationError):
    """An update replaced the model while the request waited. It must be tokenized again."""


class NonFiniteError(GenerationError):
    """The model produced NaN or infinity for this request, so nothing was sampled from it."""
