"""Made-up steps that compile kernels and measure memory. They touch only the padding slot."""

from collections.abc import Iterator

from shardwell.core.protocol import DRAFTED, NewRequest, Sampling, Step
from shardwell.kernels.candidates import CUDNN_TOKENS
from shardwell.workers.config import RunnerConfig

_ALTERNATIVES = 20
_SHORT = 256  # beyond this many tokens, our attention over earlier context has no new variants
_EVERYTHING = Sampling(
    temperature=1.0,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    presence_penalty=0.1,
    logit_bias={0: 1.0},
    logprobs=_ALTERNATIVES,
    prompt_logprobs=_ALTERNATIVES,
)


class DummyRun:
    def __init__(self, config: RunnerConfig, slot: int, max_rows: int, slice_rows: int) -> None:
        self._config = config
        self._slot = slot
        self._max_rows = max_rows
        self._slice_rows = slice_rows

    def decodes(self, rows: int) -> Step:
        return self._step([1] * rows)

    def small(self) -> Iterator[Step]:
        """Each kind of kernel once: enough where compiled code does not depend on shapes."""
        yield self.decodes(1)
        yield self._demanding(self._prefill(min(3, self._config.max_num_batched_tokens), 0))
        config = self._config
        # Prompt lookup can be turned on without the workers, and recurrences treat drafts apart.
        drafts = config.draft or (config.device == "cuda" and config.cache_layout(1).has_state)
        if drafts and min(config.max_num_batched_tokens, config.max_model_len) > 2:
            step = self._step([2])
            step.starts, step.tokens, step.drafts = [1], [0, DRAFTED if config.draft else 0], {0: 1}
            yield step

    def varied(self) -> Iterator[Step]:
        """Enough sizes to meet each variant of a kernel that is compiled for its shapes."""
        yield from self.small()
        budget = self._config.max_num_batched_tokens
        for size in (1 << power for power in range(1, (budget - 1).bit_length())):
            yield self._prefill(size, 0)
            if size <= _SHORT:
                yield self._prefill(size, 1, late=True)
            if size <= self._max_rows:
                yield self._demanding(self.decodes(size))
        if budget <= _SHORT:  # the longest chunk may be the only one that attention cuts into tiles
            yield self._prefill(budget, 0)
        if budget >= CUDNN_TOKENS:
            yield self._prefill(CUDNN_TOKENS, 0, late=True)
        yield self._busiest()

    def largest(self) -> Iterator[Step]:
        """The steps that need the most memory."""
        yield self._prefill(self._config.max_num_batched_tokens, 0)
        yield self._demanding(self.decodes(self._max_rows))
        yield self._busiest()

    def _busiest(self) -> Step:
        budget = self._config.max_num_batched_tokens
        return self._demanding(self._prefill(budget, self._max_rows - 1, late=True))

    def _prefill(self, tokens: int, decodes: int, late: bool = False) -> Step:
        """``late`` puts the chunks after some cached context, which attention treats apart."""
        length = self._config.max_model_len
        whole, rest = divmod(tokens - decodes, length)
        step = self._step([1] * decodes + [length] * whole + [rest] * bool(rest))
        if late:
            context = 2 * self._config.max_num_batched_tokens
            step.starts = [min(length - count, context) for count in step.counts]
        if self._config.draft_model:
            rows = zip(step.slots, step.starts, step.counts, strict=True)
            step.catch_up = [(slot, start, [0] * count) for slot, start, count in rows]
        return step

    def _step(self, counts: list[int]) -> Step:
        rows = len(counts)
        new_requests = [NewRequest(self._slot, Sampling(), 0, [])]
        return Step(-1, [self._slot] * rows, [0] * rows, counts, [0] * sum(counts), new_requests)

    def _demanding(self, step: Step) -> Step:
        """The same rows, with every feature of sampling that takes memory."""
        step.new_requests = [NewRequest(self._slot, _EVERYTHING, 0, [])]
        step.masks = dict.fromkeys(range(len(step.slots)), b"\xff")
        most = 2 * self._slice_rows  # more slices would take time, but no more memory
        step.targets = {row: [0] * min(count - 1, most) for row, count in enumerate(step.counts)}
        return step
