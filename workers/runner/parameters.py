"""Each slot's sampling parameters, as arrays that a whole batch can index at once."""

import numpy as np
import torch
from numpy.typing import NDArray

from shardwell.core.protocol import MAX_DRAFTS, NewRequest
from shardwell.kernels.arguments import SamplingRows
from shardwell.workers.runner.sample_indices import SampleIndices
from shardwell.workers.runner.scheduled_batch import require
from shardwell.workers.runner.transfer import Ints, Transfers

# Bounds that change no sensible answer, and keep every product and quotient finite in float32.
_HUGE = 1e15
_TINY = 1e-15


def _bound(value: float, low: float, high: float) -> float:
    require(value == value, "a sampling parameter is NaN")
    return min(max(value, low), high)


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def random_keys(seeds: NDArray[np.uint64], positions: Ints) -> Ints:
    """A draw's only randomness. Mixed twice, so that neighbouring seeds share no keys."""
    return _mix(_mix(seeds) + positions.astype(np.uint64)).view(np.int64)


class Parameters:
    def __init__(self, num_slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._filters = np.zeros((3, num_slots), np.float32)  # temperature, top_p, min_p
        self._top_k = np.zeros(num_slots, np.int32)
        self._seeds = np.zeros(num_slots, np.uint64)
        self._plain = np.ones(num_slots, np.bool_)  # greedy, with nothing to adjust or report
        self.penalties = np.zeros((3, num_slots), np.float32)  # repetition, presence, frequency
        self.penalized = np.zeros(num_slots, np.bool_)
        self.biased = np.zeros(num_slots, np.bool_)
        self.biases: dict[int, tuple[Ints, NDArray[np.float32]]] = {}
        self.stop_ids: dict[int, Ints] = {}
        self.added_ids: dict[int, Ints] = {}  # only of the slots that have some
        self.first_stop = np.zeros(num_slots, np.int64)  # position from which stops are allowed
        self.logprobs = np.full(num_slots, -1, np.int64)  # alternatives; -1 for no report
        self.prompt_logprobs = np.zeros(num_slots, np.int64)

    def admit(self, new_request: NewRequest) -> None:
        slot, sampling, size = new_request.slot, new_request.sampling, self._vocab_size
        temperature = _bound(sampling.temperature, 0, _HUGE)
        temperature = temperature if temperature >= _TINY else 0
        top_p, min_p = _bound(sampling.top_p, _TINY, 1), _bound(sampling.min_p, 0, 1)
        self._filters[:, slot] = temperature, top_p, min_p
        self._top_k[slot] = sampling.top_k if 0 < sampling.top_k < size else 0
        self._seeds[slot] = sampling.seed % (1 << 64)
        self.penalized[slot] = sampling.penalized
        self.penalties[:, slot] = (
            _bound(sampling.repetition_penalty, _TINY, _HUGE),
            _bound(sampling.presence_penalty, -_HUGE, _HUGE),
            _bound(sampling.frequency_penalty, -_HUGE, _HUGE),
        )

        self.biased[slot] = bool(bias := sampling.logit_bias)
        if bias:
            require(min(bias) >= 0 and max(bias) < size, "a logit_bias id is out of range")
            values = [_bound(value, -_HUGE, _HUGE) for value in bias.values()]
            self.biases[slot] = np.array(list(bias), np.int64), np.array(values, np.float32)
        # An id that the model lacks can never be drawn, so it needs no ban.
        stops = {token for token in sampling.stop_token_ids if 0 <= token < size}
        self.stop_ids[slot] = np.array(sorted(stops), np.int64)
        banning = stops and sampling.min_tokens > 0
        first_stop = new_request.prompt_len + sampling.min_tokens if banning else 0
        self.first_stop[slot] = min(first_stop, 1 << 62)

        self.added_ids.pop(slot, None)
        if added := sampling.added_token_ids:
            require(min(added) >= 0 and max(added) < size, "an added token's id is out of range")
            self.added_ids[slot] = np.unique(np.array(added, np.int64))

        reports = sampling.logprobs is not None
        self.logprobs[slot] = _bound(sampling.logprobs or 0, 0, size) if reports else -1
        self.prompt_logprobs[slot] = _bound(sampling.prompt_logprobs or 0, 0, size)
        self._plain[slot] = not (temperature or sampling.penalized or bias or reports or added)

    def added_cells(self, slots: Ints) -> Ints:
        """Where the slots' added tokens are in flattened logits that have a row for each slot."""
        rows = enumerate(slots.tolist() if self.added_ids else ())
        size, added = self._vocab_size, self.added_ids
        cells = [added[slot] + row * size for row, slot in rows if slot in added]
        return np.concatenate(cells) if cells else np.empty(0, np.int64)

    def all_plain(self, draws: SampleIndices) -> bool:
        """Whether the largest logit decides every draw that is wanted."""
        plain = self._plain[draws.slots] & (draws.positions >= self.first_stop[draws.slots])
        return bool((plain | ~draws.wanted).all())

    def all_greedy(self, slots: Ints) -> bool:
        return not self._filters[0, slots].any()

    def sampling_rows(self, draws: SampleIndices, transfers: Transfers) -> SamplingRows:
        slots, count = draws.slots, len(draws)
        filters, top_k = self._filters[:, slots], self._top_k[slots]
        filters[0] *= draws.wanted
        keys = random_keys(self._seeds[slots], draws.positions)
        # One copy takes them all. The keys are first, where they are aligned.
        words = [keys.view(np.int32), top_k, filters.ravel().view(np.int32)]
        packed = transfers.upload(np.concatenate(words))
        temperature, top_p, min_p = packed[3 * count :].view(torch.float32).view(3, count)
        random, own_keys = filters[0] > 0, packed[: 2 * count].view(torch.int64)
        if draws.lags is not None:
            earlier = draws.positions[:, None] - np.arange(MAX_DRAFTS + 1)
            choices = transfers.upload(random_keys(self._seeds[slots, None], earlier))
            own_keys = choices.gather(1, draws.lags.long()[:, None])[:, 0]
        return SamplingRows(
            temperature=temperature,
            top_k=packed[2 * count : 3 * count],
            top_p=top_p,
            min_p=min_p,
            keys=own_keys,
            any_top_k=bool(top_k[random].any()),
            any_top_p=bool((filters[1, random] < 1).any()),
        )
