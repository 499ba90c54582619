"""The ways in which torch's MPS kernels launch their work, and the sizes at which each breaks.

Each is a function that takes a `Call`, and raises if the call is too large. It sees the call
before the kernel if an operand has over `max_elements` bytes, and after it if a result has.
"""

import math
from collections.abc import Callable

from torch import Tensor

from .calls import Call, is_packed, span, storage_behind
from .mac_kernels import has_fused_attention
from .state import state
from .versions import macos_from, torch_from

Launch = Callable[[Call], None]

TOO_LARGE = "MPSGraph does not support tensor dims larger than INT_MAX"
NEEDS_64_BITS = "tensors requiring 64-bit indexing are not supported"


def int_max() -> int:
    """What stands for 2**31 - 1, in elements or in bytes."""
    return state().max_elements


def uint_max() -> int:
    """What stands for 2**32 - 1."""
    return 2 * state().max_elements + 1


def hold(call: Call, what: str, count: int, limit: int, error: str | None = None) -> None:
    """Past `limit` a Mac raises `error`, or goes wrong in silence if there is none."""
    if count > limit:
        why = f"{what} has {count} elements, over {limit}"
        call.raises(error, why) if error else call.goes_wrong(why)


def _hold_reach(call: Call, limit: int, error: str | None = None) -> None:
    """Metal binds a tensor at a 64-bit offset, so only its own elements and span count."""
    for what, tensor in call.tensors:
        hold(call, what, tensor.numel(), limit, error)
        hold(call, f"the span of {what}", span(tensor), limit, error)


def _is_dense(call: Call) -> bool:
    """Whether one index serves for every tensor of a pointwise call."""
    tensors = [tensor for _, tensor in call.tensors]
    return all(each.is_contiguous() and each.shape == tensors[0].shape for each in tensors)


def _is_contiguous(call: Call) -> bool:
    return all(tensor.is_contiguous() for _, tensor in call.tensors)


# ---- The classes


def any_size(call: Call) -> None:
    """The host cuts the call into pieces, or loops over launches with 64-bit offsets."""


def other_ops(call: Call) -> None:
    """It calls other ops through the dispatcher (compositions.py), and each has its own class."""


def graph(call: Call, error: str | None = TOO_LARGE, limit: int | None = None) -> None:
    """MPSGraph. Torch checks dimensions and views, but never a plain tensor's count."""
    for what, tensor in call.tensors:
        hold(call, f"a dimension of {what}", max(tensor.shape, default=1), int_max(), error)
        if is_packed(tensor):
            continue
        if macos_from(15):  # A view is cut from a flat array that runs to the storage's end.
            hold(call, "the storage behind a view", storage_behind(tensor), int_max(), error)
        elif not torch_from(13):  # A view is copied first.
            hold(call, f"the span of {what}", span(tensor), uint_max())
    for what, tensor in call.tensors:
        hold(call, what, tensor.numel(), limit or int_max())


def s32(call: Call) -> None:
    """One Metal launch with signed 32-bit offsets."""
    _hold_reach(call, int_max())


def u32(call: Call) -> None:
    """One Metal launch with unsigned 32-bit offsets."""
    _hold_reach(call, uint_max())


def unknown(call: Call) -> None:
    """A Metal launch whose ceiling nobody has established."""
    s32(call)


def wide(call: Call) -> None:
    """64-bit offsets, but a thread for each element, of which a launch has under 2**32."""
    for what, tensor in call.tensors:
        hold(call, what, tensor.numel(), uint_max())


def checked_s32(call: Call) -> None:
    _hold_reach(call, int_max(), NEEDS_64_BITS)


def checked_u32(call: Call) -> None:
    _hold_reach(call, uint_max(), NEEDS_64_BITS)


# ---- Kernels that choose among them, or have a limit of their own


def by_argument(name: str, *, tensor: Launch, number: Launch) -> Launch:
    return lambda call: (tensor if call.takes_tensor(name) else number)(call)


def by_layout(*, contiguous: Launch, strided: Launch) -> Launch:
    return lambda call: (contiguous if _is_contiguous(call) else strided)(call)


def _hold_bytes(call: Call, error: str | None = None) -> None:
    """2 GiB of span, the size of the pieces into which the host cuts other pointwise calls."""
    for what, tensor in call.tensors:
        reach = max(tensor.numel(), span(tensor) * tensor.element_size())
        if reach > int_max():
            why = f"{what} spans {reach} bytes, over {int_max()}"
            call.raises(error, why) if error else call.goes_wrong(why)


def clamp(call: Call) -> None:
    """With two tensor bounds, the pieces go to the launcher for two inputs."""
    if call.takes_tensor("min") and call["min"] is not None and call["max"] is not None:
        _hold_bytes(call, "Can't be indexed using 32-bit iterator")


def lerp(call: Call) -> None:
    if call.takes_tensor("weight"):
        u32(call) if _is_dense(call) else _hold_bytes(call)


def masked_fill(call: Call) -> None:
    hold(call, "an operand", call["self"].numel(), uint_max(), NEEDS_64_BITS)
    if not _is_contiguous(call) or call["mask"].shape != call["self"].shape:
        s32(call)


def bernoulli(call: Call) -> None:
    if call.takes_tensor("p") or "p" not in call.arguments:  # Then `self` holds the odds.
        u32(call)


def fill_by_graph(call: Call) -> None:
    """Zeros go into a contiguous tensor by blits, which are cut at 4 GiB."""
    is_zero = call.op == "zero" or (not call.takes_tensor("value") and call["value"] == 0)
    if not (is_zero and _is_contiguous(call)):
        graph(call)


def nonzero_up_to_int_max(launch: Launch) -> Launch:
    def check(call: Call) -> None:
        error = "nonzero is not supported for tensors with more than INT_MAX elements"
        hold(call, "an operand", call["self"].numel(), int_max(), error)
        launch(call)

    return check


def wide_result(call: Call) -> None:
    """As `wide`, for a kernel that reads only a part of its source."""
    for result in call.results:
        hold(call, "the result", result.numel(), uint_max())


def cat(call: Call) -> None:
    """Blocks along dimension 0 are copied whole. The general kernel chooses its width by
    dimension and not by count, so it stays narrow."""
    tensors = [tensor for _, tensor in call.tensors]
    if not (tensors and _is_contiguous(call) and len({each.dtype for each in tensors}) == 1):
        s32(call)
    elif call["dim"] not in (0, -tensors[0].dim()):
        wide(call) if torch_from(14) else s32(call)


def planes(call: Call) -> None:
    """64-bit offsets between the channels of an image, and presumably not within one."""
    for what, tensor in call.tensors:
        hold(call, f"one plane of {what}", math.prod(tensor.shape[2:]), int_max())


def group_norm(call: Call) -> None:
    hold(call, "the list of groups", call["N"] * call["group"], uint_max(), NEEDS_64_BITS)


def measured_graph(call: Call) -> None:
    """A graph that was right on plain tensors of 2**32 elements, but was tried on macOS 27 only."""
    graph(call, limit=uint_max() + 1 if macos_from(27) and _is_contiguous(call) else None)


def bmm(call: Call) -> None:
    """Torch cuts a large result up itself, and ignores the strides of the factors as it does."""
    factors = {name: call[name] for name in ("self", "mat2")}
    if macos_from(27) and all(factor.is_contiguous() for factor in factors.values()):
        views = [result for result in call.results if not is_packed(result)]
        call = Call(call.op, call.schema, factors, views)
    measured_graph(call)


def attention(call: Call) -> None:
    inputs = (call[name] for name in ("query", "key", "value", "attn_mask", "is_causal"))
    unknown(call) if has_fused_attention(*inputs) else graph(call)


def copy(call: Call) -> None:
    names = ("self", "src") if call.op == "copy" else ("dst", "self")
    target, source = (call[name] for name in names)
    if target.numel() == 0:
        return
    sides = Call("copy_", call.schema, {"target": target, "source": source}, [])
    casts = target.dtype != source.dtype and source.is_mps  # The CPU casts what it sends.
    if not torch_from(13):
        _copy_in_one_launch(sides, target, source, casts)
    elif casts and not target.is_mps:  # Its offset and count are cut to 32 bits.
        hold(sides, "a cast to the host", source.numel(), uint_max())
        if (offset := source.storage_offset() * source.element_size()) > uint_max():
            sides.goes_wrong(f"a cast to the host starts {offset} bytes in, over {uint_max()}")


def _copy_in_one_launch(call: Call, target: Tensor, source: Tensor, casts: bool) -> None:
    if casts:
        graph(call, error=None)
    broadcasts = source.is_mps and source.numel() != target.numel()
    if broadcasts or not _is_contiguous(call):
        s32(call) if target.dim() == 1 else u32(call)
