"""Model hubs, each with a local cache of snapshots by commit."""

from shardwell.workers.checkpoint.hubs.hub import Hub
from shardwell.workers.checkpoint.hubs.huggingface import HuggingFace
from shardwell.workers.checkpoint.hubs.modelscope import ModelScope

HUBS: dict[str, type[Hub]] = {"huggingface": HuggingFace, "modelscope": ModelScope}
