"""A failure here names the private part of torch that an upgrade changed."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from shardwell.core import torch_private

TIMEOUT = timedelta(seconds=7)


def loopback_options():
    device = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1", lazy_init=False)
    return torch_private.gloo_options(device, TIMEOUT)


def test_gloo_options_still_take_a_device_a_thread_count_and_a_timeout():
    options = loopback_options()
    assert (len(options._devices), options._threads, options._timeout) == (1, 1, TIMEOUT)
    assert not getattr(options, "__dict__", None), "torch no longer reads these attributes"


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch was built without NCCL")
def test_nccl_options_still_take_a_timeout():
    options = torch_private.nccl_options(TIMEOUT)
    assert options._timeout == TIMEOUT
    assert not getattr(options, "__dict__", None), "torch no longer reads this attribute"


def test_a_back_end_still_gathers_into_one_tensor():
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, loopback_options())
    options, gathered = torch_private.AllgatherOptions(), torch.zeros(3)
    options.timeout, options.asyncOp = TIMEOUT, False
    gather = getattr(backend, torch_private.ALL_GATHER_INTO_TENSOR)
    gather(gathered, torch.arange(3.0), options).wait()
    assert gathered.tolist() == [0, 1, 2]


def test_an_unowned_tensor_shares_an_address_and_no_storage():
    x = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
    alias = torch_private.unowned(x[1:, ::2])
    x += 1
    assert alias.tolist() == [[5, 7], [9, 11]]
    assert alias.untyped_storage() is not x.untyped_storage()


def test_attention_still_gives_its_log_sum_exp():
    q, kv = (torch.empty(1, *n, 16, dtype=torch.half, device="meta") for n in ((4, 5), (2, 7)))
    for result, sums in (
        torch_private.cudnn_attention(q, kv, kv, False, 0.5),
        torch_private.flash_attention(q, kv, kv, 0.5),
    ):
        assert (result.shape, sums.shape, sums.dtype) == (q.shape, (1, 4, 5), torch.float32)


def test_torch_still_calls_a_store_that_is_written_in_python():
    class Recorder(torch_private.Store):
        def set(self, key, value):
            written[key] = value

    written = {}
    store = Recorder()
    dist.PrefixStore("group", store).set("key", "value")
    assert written == {"group/key": b"value"}
