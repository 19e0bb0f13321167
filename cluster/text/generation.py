"""Runs every choice of some jobs on a backend, and merges their pieces into one stream."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from shardwell.cluster.errors import OverloadedError
from shardwell.cluster.protocol import Backend
from shardwell.cluster.text.choice import Choice, Piece
from shardwell.cluster.text.job import Job
from shardwell.workers.protocol import Logprobs

_MAX_IN_FLIGHT = 1024  # fills any batch, and spares the backend the rest of a huge one
_RETRY_S = 0.05
_PATIENCE_S = 600.0  # how long a queue may stay full of others' requests


class Generation:
    """Feeds choices in as the queue allows. Always ``close()`` it.

    A job's further choices start once its first has been prefilled, and so find the prompt in the
    prefix cache. A choice that fails alone ends with a piece that holds the error.
    """

    def __init__(self, backend: Backend, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        # Known for a job from its first piece on.
        self.cached_tokens = [0] * len(jobs)
        self.prompt_logprobs: list[list[Logprobs] | None] = [None] * len(jobs)
        self._backend = backend
        self._unfinished = sum(job.params.n for job in jobs)
        self._single = self._unfinished == 1
        self._waiting = deque((prompt, 0) for prompt in range(len(jobs)))
        self._prefilled: set[int] = set()
        self._running: dict[Choice, asyncio.Task[None] | None] = {}
        # Bounded, so that a slow reader's tokens merge in the backend instead of piling up here.
        self._pieces: asyncio.Queue[tuple[Choice, Piece | Exception]] = asyncio.Queue(64)

    def start(self) -> None:
        """Optional: raises ``OverloadedError`` now, rather than waiting, if there is no room."""
        refusal = self._feed()
        if refusal is not None and not self._running:
            raise refusal

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Piece:
        if not self._unfinished:
            raise StopAsyncIteration
        if self._waiting and not self._running:
            await self._wait_for_room()
        if self._single:
            choice = next(iter(self._running))
            piece = await choice.next()
        else:
            choice, outcome = await self._pieces.get()
            if isinstance(outcome, Exception):
                raise outcome
            piece = outcome

        if news := piece.prompt not in self._prefilled:
            self._prefilled.add(piece.prompt)
            if choice.first is not None:
                self.cached_tokens[piece.prompt] = choice.first.cached_tokens or 0
                self.prompt_logprobs[piece.prompt] = choice.first.prompt_logprobs
            siblings = range(self.jobs[piece.prompt].params.n - 1, 0, -1)
            self._waiting.extendleft((piece.prompt, index) for index in siblings)
        if piece.finish_reason is not None:
            choice.close()
            del self._running[choice]
            self._unfinished -= 1
        if news or piece.finish_reason is not None:
            self._feed()
        return piece

    def close(self) -> None:
        """Abort whatever has not finished."""
        self._unfinished = 0
        self._waiting.clear()
        for choice, pump in self._running.items():
            choice.close()
            if pump is not None:
                pump.cancel()
        self._running.clear()

    def _feed(self) -> OverloadedError | None:
        while self._waiting and len(self._running) < _MAX_IN_FLIGHT:
            prompt, index = self._waiting[0]
            job = self.jobs[prompt]
            try:
                deltas = self._backend.submit(job.sibling(index), job.model)
            except OverloadedError as refusal:
                return refusal
            self._waiting.popleft()
            choice = Choice(job, prompt, index, deltas)
            self._running[choice] = (
                None if self._single else asyncio.create_task(self._pump(choice))
            )
        return None

    async def _wait_for_room(self) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while (refusal := self._feed()) is not None and not self._running:
            if time.monotonic() > deadline:
                raise refusal
            await asyncio.sleep(_RETRY_S)

    async def _pump(self, choice: Choice) -> None:
        try:
            while True:
                piece = await choice.next()
                await self._pieces.put((choice, piece))
                if piece.finish_reason is not None:
                    return
        except Exception as error:
            await self._pieces.put((choice, error))
