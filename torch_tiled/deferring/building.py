"""When a result that fits is built although its op has a rule, so that deferral does no harm."""

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring import callers
from torch_tiled.deferring.tensor import Deferred, is_large
from torch_tiled.deferring.thresholds import thread
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import Call

# With these, autograd makes a leaf's gradient from the one that arrives.
MAKE_GRADIENTS = ("detach", "clone", "new_empty_strided")
_MOST_TOUCHES, _MOST_TOUCHES_OF_A_BLANK = 25, 5
GRADIENT = "it is a leaf's gradient"
_MOST_HELD = 2  # A result is built once its graph keeps copies of this many times its size.
_PUTS = "index_put", "_index_put_impl", "index_copy", "index_add", "scatter", "scatter_add"


def _makes_gradient(call: Call) -> bool:
    node = internals.running_autograd_node() if call.name in MAKE_GRADIENTS else None
    return node is not None and not thread.is_handling_op and node.name().endswith("AccumulateGrad")


def needs_plain_result(call: Call) -> bool:
    is_alias = call.name == "detach" and not thread.is_handling_op
    return _makes_gradient(call) or (is_alias and callers.is_subclassing())


def _is_used_as_storage(call: Call) -> bool:
    """Whether data goes into what a factory made, as into a cache or a table, and that fits."""
    target, *others = call.tensors
    if not isinstance(target, Deferred) or not target._storage.is_blank:
        return False
    if internals.running_autograd_node() and not torch.is_grad_enabled():
        return False  # The backward of `max` or `topk` scatters into zeros, and passes them on.
    are_plain = not any(is_large(each) or each.layout != torch.strided for each in others)
    if not (call.signature.is_in_place and are_plain):
        return False
    given = [each for each in others if each is not call.get("index")]
    data = [each for each in given if layout.distinct_bytes(each) > each.itemsize]
    has_source = any(each is others[-1] and each.dtype == target.dtype for each in data)
    is_copy = call.name in ("copy", *_PUTS) and has_source
    is_drawn = torch.Tag.nondeterministic_seeded in call.op.tags
    is_as_large = any(each.nbytes >= target.nbytes for each in data)
    return (is_copy or is_drawn or is_as_large) and target._storage.fits()


def reason_to_build(call: Call, first: Deferred, *, is_written: bool) -> str | None:
    """Why a result that fits is better built before this op."""
    storage = first._storage
    if storage.node is None:
        return None
    if needs_plain_result(call) and storage.fits():
        return GRADIENT if _makes_gradient(call) else "a subclass is made of it"
    if is_written and _is_used_as_storage(call):
        return "it is used as storage"
    if not thread.is_handling_op and not call.op.is_view and (is_written or not is_large(first)):
        storage.touches += 1
        most = _MOST_TOUCHES_OF_A_BLANK if storage.is_blank else _MOST_TOUCHES
        if storage.terms.may_keep and not storage.touches % most and storage.fits():
            return "it is used as storage"
    return None


def build_if_it_holds_more(tensor: Tensor) -> None:
    """As when plain tensors of its size are added to it in a loop."""
    if isinstance(tensor, Deferred) and (node := tensor._storage.node):
        is_more = node.held_bytes > _MOST_HELD * node.nbytes + thread.terms.budget
        if is_more and tensor._storage.fits():
            tensor._storage.build("its operands take more")
