"""A rank's weights in the host store, as its successors find them."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from shardwell.workers.host_store.files import Segment, SegmentHolder, StoreAccess
from shardwell.workers.host_store.rank_store import RankStore

CHECKPOINT = torch.arange(300.0)


@pytest.fixture
def access():
    holder = SegmentHolder()
    gc.disable()  # a card's allocator runs no collection before it gives up
    yield StoreAccess(holder.hold(0, ["weights"], {}), (), (), "weights", (0,))
    gc.enable()


def start(access, fp8_cores):
    """Whether a new rank reads the checkpoint. It must have the right weights either way."""
    allocated, reads = [], []

    def allocate_pages(count, nbytes):
        pages = torch.empty(count, nbytes, dtype=torch.uint8)
        allocated.append(weakref.ref(pages.untyped_storage()))
        return pages

    def load():
        assert not any(each() is not None for each in allocated), "a card has no room for both"
        reads.append(True)
        return {"packed for FP8 cores": fp8_cores, "values": CHECKPOINT.clone()}

    kernels = SimpleNamespace(
        device=torch.device("cpu"), rounds_fp8_inputs=fp8_cores, allocate_pages=allocate_pages
    )
    store = RankStore(None, None, kernels, 1)
    store.open(access)
    model = store.model(load, object(), lambda *_: None)
    assert model["packed for FP8 cores"] == fp8_cores
    assert torch.equal(model["values"], CHECKPOINT)
    return bool(reads)


def test_a_rank_that_moves_to_another_kind_of_card_packs_its_weights_anew(access):
    cards = True, True, False, False, True
    assert [start(access, each) for each in cards] == [True, False, True, False, True]


def test_damaged_weights_are_freed_and_replaced(access):
    start(access, False)
    Segment(access.segments["weights"]).stripes[0].resize(100)
    assert [start(access, False), start(access, False)] == [True, False]
