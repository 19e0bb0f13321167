"""Keeps the tokenizer, template and defaults of whatever a backend serves now."""

import asyncio
from dataclasses import replace

from shardwell.cluster.protocol import Backend, ServedModel
from shardwell.cluster.text.defaults import read_defaults
from shardwell.cluster.text.job import JobMaker
from shardwell.cluster.text.template import ChatTemplate
from shardwell.cluster.text.tokenizer import Tokenizer


class Frontend:
    """Used from the backend's event loop."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._maker: JobMaker | None = None
        self._loading = asyncio.Lock()

    async def maker(self) -> JobMaker:
        async with self._loading:
            while (maker := self._maker) is None or maker.model is not self.backend.model:
                model = self.backend.model
                if maker and replace(maker.model, adapters=model.adapters) == model:
                    self._maker = replace(maker, model=model)
                else:
                    self._maker = await asyncio.to_thread(load_maker, model)
            return maker


def load_maker(model: ServedModel) -> JobMaker:
    from shardwell.workers.checkpoint.source import fetch_metadata

    tokenizer = Tokenizer(fetch_metadata(model.tokenizer), model.trust_remote_code)
    template = ChatTemplate(tokenizer, model.chat_template)
    return JobMaker(model, tokenizer, template, read_defaults(fetch_metadata(model.source)))
