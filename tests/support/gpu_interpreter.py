"""Checks of the GPU kernels that run in Triton's interpreter; see ``gpu_process``."""

import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from shardwell.kernels.arguments import Batch
from shardwell.kernels.cache import KvCache
from shardwell.kernels.conformance import cases
from shardwell.kernels.conformance.attention import Scene, attend
from shardwell.kernels.conformance.matmul import Layout
from shardwell.kernels.conformance.recurrent import StateScene, recur
from shardwell.kernels.conformance.trial import Trial
from shardwell.kernels.gpu import Card, GpuKernels, attention, matmul, rowwise
from shardwell.kernels.shapes import BLOCK_SIZE, HeadLayout, StateLayout
from tests.emulator.ptx import evaluate_ptx
from tests.emulator.shortcuts import take_shortcuts

np.seterr(all="ignore")  # NaN and overflow are among the inputs
torch.set_num_threads(1)
take_shortcuts()

HOPPER = Card(90, 2, 227 * 1024)


def conform(name, dtype):
    # Hopper's packing differs, so each type takes one of the two.
    card = HOPPER if dtype == "float32" else None
    cases(tiny=True)[name](GpuKernels(getattr(torch, dtype), "cpu", card))


def half_precision():
    return Trial(GpuKernels(torch.float16, "cpu"))


def flash_between_other_chunks():
    """Returns the lengths that went to torch's FlashAttention."""
    scene = Scene(HeadLayout(4, 2, 16, 2), [(1, 2), (21, 21), (20, 20), (20, 22), (23, 23), (2, 2)])
    library = torch.nn.functional.scaled_dot_product_attention
    with (
        mock.patch.object(attention, "FLASH_TOKENS", 20),
        mock.patch.object(attention.F, "scaled_dot_product_attention", wraps=library) as spy,
    ):
        attend(half_precision(), replace(scene, scale=0.4))
    return [call.args[0].shape[2] for call in spy.call_args_list]


def options_that_flash_attention_lacks():
    scene = Scene(HeadLayout(2, 1, 16, 2), [(20, 20)])
    latent = {"heads": HeadLayout(2, 1, 24, 2, latent=16), "query_dim": 12}
    chunked = {"window": 19, "chunked": True}
    with mock.patch.object(attention, "FLASH_TOKENS", 20):
        for option in {"sinks": True}, {"soft_cap": 1.0}, {"fp8": True}, chunked, latent:
            attend(half_precision(), replace(scene, **option))


def parts_of_drafts_across_the_edge_of_a_chunk():
    """The later tokens see no key of the first part, which has their sink."""
    scene = Scene(HeadLayout(2, 1, 16, 2), [(4, 302)], window=150, chunked=True, sinks=True)
    attend(half_precision(), scene)


def tiles_of_a_card_without_tensor_cores():
    kernels = GpuKernels(torch.float16, "cpu", Card(75, 2, 64 * 1024))
    trial = Trial(kernels)
    attend(trial, Scene(HeadLayout(4, 2, 16, 2), [(1, 70), (3, 40)]))
    attend(trial, Scene(HeadLayout(4, 2, 16, 2), [(20, 45)]))
    attend(trial, Scene(HeadLayout(9, 1, 24, 9, latent=16), [(1, 20), (2, 5)], query_dim=12))
    weight, x = Layout("int4", 128).draw(trial, 40, 256), trial.activations(70, 256)
    trial.close(*(k.linear(x, k.pack(weight)) for k in (kernels, trial.reference)))


def more_sequences_than_one_launch():
    with mock.patch.object(attention, "SPLIT_SEQUENCES", 2):
        attend(half_precision(), Scene(HeadLayout(2, 1, 16, 2), [(1, 3), (1, 5), (1, 2)]))


def padding_beside_a_chunk_with_more_tiles_than_programs():
    small = HeadLayout(1, 1, 16, 1)
    scene = StateScene(StateLayout(small, 8, 4), small, [(19, 25)], padding=2)
    with mock.patch("shardwell.kernels.gpu.recurrent._CONV_PARTS", 2):
        recur(half_precision(), scene)


def blocks_beyond_32_bits():
    """The cache is a sparse file, of which only the last few blocks are ever touched."""

    def allocate(num_blocks, page_bytes):
        with tempfile.NamedTemporaryFile() as file:
            size = num_blocks * page_bytes
            data = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
        return data.view(num_blocks, page_bytes)

    trial = half_precision()
    trial.kernels.allocate_pages = allocate
    first_block = 2**31 // (BLOCK_SIZE * 16)
    attend(trial, Scene(HeadLayout(8, 1, 16, 8), [(1, 4), (9, 12)], first_block=first_block))
    small = HeadLayout(1, 1, 16, 1)
    scene = StateScene(StateLayout(small, 8, 2), small, [(2, 3)], first_block=first_block)
    recur(trial, scene)


def nan_weight_spoils_only_its_output():
    trial = half_precision()
    weight = Layout("fp8", 16).draw(trial, 4, 32)
    weight.codes[2, 20] = 0xFF
    y = trial.kernels.linear(trial.activations(1, 32), trial.kernels.pack(weight))
    return y[0].isnan().tolist()


def experts_of_which_some_are_reordered():
    trial = half_precision()
    stack = [Layout("int4", 16, shuffled=True).draw(trial, 32, 32) for _ in range(2)]
    stack[0] = replace(stack[0], input_order=None)
    down = [Layout("int4", 16).draw(trial, 32, 16) for _ in range(2)]
    x, ids, weights = trial.activations(2, 32), trial.indices([[0], [1]]), torch.ones(2, 1)
    trial.close(
        *(
            kernels.experts(x, ids, weights, *map(kernels.pack_experts, (stack, down)))
            for kernels in (trial.kernels, trial.reference)
        )
    )


@triton.jit
def _unpack_bfloat16(out, values, scales, RUN: tl.constexpr):
    row = tl.arange(0, 64)
    words = tl.load(values + row[:, None] * 16 + tl.arange(0, 16)[None, :])
    numbers, _ = matmul._unpack(words, tl.load(scales + row), matmul._INT4, RUN, tl.bfloat16)
    tl.store(out + row[:, None] * 128 + tl.arange(0, 128)[None, :], numbers)


def int4_unpacks_exactly_to_bfloat16():
    def inline_asm(builder, source, constraints, values, *_):
        result = evaluate_ptx(source, [value.data for value in values])
        return mock.Mock(get_result=lambda _: interpreter.TensorHandle(result, tl.int32))

    trial = Trial(GpuKernels(torch.bfloat16, "cpu", HOPPER))
    weight = Layout("int4", 128).draw(trial, 64, 128)
    matrix, out = trial.kernels.pack(weight), torch.empty(64, 128, dtype=torch.bfloat16)
    with mock.patch.object(interpreter.InterpreterBuilder, "create_inline_asm", inline_asm):
        _unpack_bfloat16[(1,)](out, matrix.values, matrix.scales, matrix.run)
    trial.equal(out, (weight.codes - weight.zeros).bfloat16())


def loops_that_only_large_inputs_repeat():
    """On a card this wide, sums have over 8 parts and attention over 16."""
    trial = Trial(GpuKernels(torch.float16, "cpu", Card(90, 132, 227 * 1024)))
    weight, x = Layout("int4", 128).draw(trial, 3, 2560), trial.activations(1, 2560)
    trial.close(*(k.linear(x, k.pack(weight)) for k in (trial.kernels, trial.reference)))

    stacks = [[Layout("dense").draw(trial, rows, 16) for _ in range(2)] for rows in (32, 16)]
    x, ids, weights = trial.activations(1030, 16), trial.integers(2, 1030, 1), torch.ones(1030, 1)
    with mock.patch.multiple(  # these two are tested elsewhere, and slow at a program for each row
        rowwise,
        act_and_mul=lambda x, *_: trial.reference.act_and_mul(x),
        add_parts=lambda parts, *_: parts[:, 0],
    ):
        actual = trial.kernels.experts(x, ids, weights, *map(trial.kernels.pack_experts, stacks))
    plain = map(trial.reference.pack_experts, stacks)
    trial.close(actual, trial.reference.experts(x, ids, weights, *plain))

    trial.kernels = GpuKernels(torch.float16, "cpu", Card(90, 5, 227 * 1024))
    heads, length = HeadLayout(1, 1, 16, 1), 17 * 128 + 5
    pages = trial.activations(137, heads.block_elements).view(torch.uint8)
    cache, query = KvCache.over(pages, heads, torch.float16), trial.activations(1, 16)
    zero, table = trial.indices([0]), trial.indices(torch.arange(137).flip(0)[None])
    starts, lengths = trial.indices([0, 1]), trial.indices([length])
    batch = Batch(zero, zero, zero, zero, starts, lengths, zero, table, 1, ())
    actual = trial.kernels.attention(query, cache, batch, heads)
    trial.close(actual, trial.reference.attention(query, cache, batch, heads))


def packed_share(kind):
    """The bytes of a packed matrix over those of the same matrix in 16 bits."""
    trial = half_precision()
    matrix = trial.kernels.pack(Layout(kind, 16 if kind == "fp4" else 128).draw(trial, 64, 256))
    return (matrix.values.nbytes + matrix.scales.nbytes) / (2 * 64 * 256)
