"""torch's CUDA operators: their real host code runs muted, and a CPU twin is queued."""

import warnings

import torch

from vgpu import DRY, device, lib
from vgpu.device import Address, map_leaves

#: Operators whose CUDA versions launch nothing, or only through other operators.
_HOST_ONLY = {
    "empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned",
    "_local_scalar_dense", "_fused_sdp_choice", "_reshape_alias", "_efficientzerotensor",
}  # fmt: skip

_library = torch.library.Library("aten", "IMPL")


def _flash_attention(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    attend = torch.nn.functional.scaled_dot_product_attention
    keys = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ keys.mT * (scale or query.shape[3] ** -0.5)
    if causal:
        scores += torch.full(scores.shape[2:], -torch.inf).triu(1)
    result = attend(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)
    return result, scores.logsumexp(3)


def _scaled_mm(a, b, a_scales, a_recipe, _, b_scales, b_recipe, __, bias, dtype, *rest):
    """Scales are read as cuBLAS reads their memory, whatever their strides claim."""

    def scaled(codes, scales, recipe):  # ``codes`` is [rows or outputs, columns]
        kind, groups = torch.nn.functional.ScalingType, -(-codes.shape[1] // 128)
        memory = scales.as_strided((scales.numel(),), (1,))
        if recipe == kind.RowWise.value:
            return codes.float() * memory[:, None]
        if recipe == kind.BlockWise1x128.value:
            assert len(codes) % 4 == 0, "cuBLAS refuses this many rows"
            scales = memory.view(groups, len(codes)).T
        else:
            assert recipe == kind.BlockWise128x128.value
            scales = memory.view(-1, -(-groups // 4) * 4).repeat_interleave(128, 0)[: len(codes)]
        return codes.float() * scales.repeat_interleave(128, 1)[:, : codes.shape[1]]

    product = scaled(a, *a_scales, *a_recipe) @ scaled(b.T, *b_scales, *b_recipe).T
    return (product if bias is None else product + bias).to(dtype)


def _cudnn_attention(query, key, value, bias, sums, dropout=0.0, causal=False, *_, scale=None):
    result, sums = _flash_attention(query, key, value, dropout, causal, scale=scale)
    return result, sums[..., None]


def _allocate_for_cudnn(keys, query, key, *_, **__):
    """In place of torch's host code, which would start cuDNN. Its checks come before this."""
    nothing, sums = query.new_empty(0), query.new_empty(*query.shape[:3], 1, dtype=torch.float32)
    lengths = query.shape[2], key.shape[2]
    return torch.empty_like(query), sums, nothing, nothing, *lengths, *[nothing] * 3


_CUDNN = "aten::_scaled_dot_product_cudnn_attention"

#: CPU versions of operators that only CUDA has.
_TWINS = {
    "aten::mm.dtype": lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
    "aten::_scaled_dot_product_flash_attention": _flash_attention,
    "aten::_scaled_mm_v2": _scaled_mm,
    _CUDNN: _cudnn_attention,
}


def _freeze(value):
    if isinstance(value, torch.Tensor):
        return Address(value) if value.is_cuda else value.clone()
    if isinstance(value, torch.Generator):  # repeatable, but not Philox's numbers
        return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())))
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _thaw(value):
    return value.view() if isinstance(value, Address) else value


def _store(target, value):
    if isinstance(target, Address):
        target.view().copy_(value)
    elif isinstance(target, list | tuple):
        for pair in zip(target, value, strict=False):
            _store(*pair)


def _reads_values(operator, name, args):
    """Whether the result's shape depends on the data, so that CUDA makes the host wait."""
    if name.startswith(("aten::index.Tensor", "aten::_index_put_impl_")):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return not dynamic.isdisjoint(operator.tags)


def _wrap_numbers(operator, args):
    """Python is handed the 2 of ``x * 2`` as a number, where the C++ kernel wants a tensor."""
    for value, formal in zip(args, operator._schema.arguments, strict=False):
        if isinstance(value, int | float) and isinstance(formal.type, torch.TensorType):
            other = next(filter(torch.is_tensor, args))
            exact = other.is_floating_point() and other.dim()  # then a wider type does not spread
            dtype = torch.float64 if exact else torch.result_type(other, value)
            value = torch.tensor(value, dtype=torch.float64 if exact else None).to(dtype)
        yield value


def _emulate(name):
    host = (
        _allocate_for_cudnn if name == _CUDNN else torch.library.get_kernel(name, "CUDA").call_boxed
    )
    packet, _, overload = name.removeprefix("aten::").partition(".")

    def kernel(keys, *args, **kwargs):
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        twin, args = _TWINS.get(name, operator), tuple(_wrap_numbers(operator, args))
        if lib.vgpu_muted() or (packet == "copy_" and args[0].is_cuda != args[1].is_cuda):
            return host(keys, *args, **kwargs)
        if _reads_values(operator, name, args):
            torch.cuda.current_stream().synchronize()
            inputs, options = map_leaves(_thaw, map_leaves(_freeze, (args, kwargs)))
            result = twin(*inputs, **options)
            if operator._schema.is_mutable:
                return args[0]
            return map_leaves(lambda x: x.cuda() if torch.is_tensor(x) else x, result)

        # torch's real host code checks the arguments, allocates, and waits wherever it would.
        lib.vgpu_mute(1)
        try:
            result = host(keys, *args, **kwargs)
        finally:
            lib.vgpu_mute(0)
        frozen = map_leaves(_freeze, (args, kwargs))
        outputs = None if operator._schema.is_mutable else map_leaves(_freeze, result)

        def run():
            if (defect := device.defect(name)) not in (None, "wrong"):
                device.require_mapped(8)
            inputs, options = map_leaves(_thaw, frozen)
            _store(outputs, twin(*inputs, **options))
            if defect:
                outputs.view().mul_(2)

        device.note_launch(name)
        if error := device.submit(name, run):
            raise torch.AcceleratorError(f"CUDA error: {error}")
        return result

    return kernel


def _skip_stacking_weights():
    """Nothing will read them, and copying a large model on the host would be most of the time."""
    cat = torch.cat

    def hollow(tensors, *args, **kwargs):
        first = tensors[0]
        if args or kwargs or not first.is_cpu or first.dim() != 2 or first.nbytes < 1 << 18:
            return cat(tensors, *args, **kwargs)
        return first.new_empty(sum(map(len, tensors)), first.shape[1])

    torch.cat = hollow


def _note_replays():
    replay = torch.cuda.CUDAGraph.replay

    def noted(graph):
        device.note_launch("graph")
        replay(graph)

    torch.cuda.CUDAGraph.replay = noted


def attach():
    _note_replays()
    if DRY:
        _skip_stacking_weights()
    with warnings.catch_warnings(action="ignore"):
        for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"}:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            if not name.startswith("aten::") or packet in _HOST_ONLY:
                continue
            returns = torch._C._get_schema(f"aten::{packet}", overload).returns
            if not any(each.alias_info and not each.alias_info.is_write for each in returns):
                _library.impl(name, _emulate(name), "CUDA", with_keyset=True, allow_override=True)
    device.start()
