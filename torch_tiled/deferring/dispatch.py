"""What happens to an op that has a deferred operand, or that may start a deferred result."""

import contextlib
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals, table
from torch_tiled.common import tape
from torch_tiled.deferring import building, thresholds, updates
from torch_tiled.deferring.storage import writing
from torch_tiled.deferring.tensor import (
    Deferred,
    NotLarge,
    adopt,
    geometry_of,
    handling,
    is_large,
    node_of,
    over_storage,
    read,
    wrap,
)
from torch_tiled.deferring.thresholds import Terms, thread
from torch_tiled.internals import OpOverload
from torch_tiled.table.deferral import deferral_of, start_of
from torch_tiled.tiling import layout, statistics
from torch_tiled.tiling.call import (
    Call,
    map_tensors,
    signature_of,
    tensors_in,
    with_numbers_as_tensors,
)
from torch_tiled.tiling.devices import facts_for

_IMPLICIT = "CompositeImplicitAutograd"
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_OVERWRITING = ("copy", "fill", "zero")  # They need not read what they write.
_SLICINGS = torch.ops.aten.select.int, torch.ops.aten.slice.Tensor

Rule = Callable[[Call], Any]


@cache
def _name_of(op: OpOverload) -> str:
    return op.name().partition("::")[2]


@cache
def _rule_of(op: OpOverload) -> Rule | None:
    is_known = op.namespace in ("aten", "torch_tiled")
    name, *options = (is_known and deferral_of(_name_of(op))) or ("",)
    if not name and op.namespace == "aten" and torch.Tag.pointwise in op.tags:
        name = "pointwise.each"
    if not name:
        return None
    module, _, function = name.partition(".")
    rule = getattr(importlib.import_module(f"{__package__}.rules.{module}"), function)
    return lambda call: rule(call, *options)


@cache
def _is_view(op: OpOverload) -> bool:
    return op.namespace == "aten" and (
        op.is_view or table.base_name(_name_of(op)) in _UNDECLARED_VIEWS
    )


@cache
def _is_made_of_ops(op: OpOverload, device: str) -> bool:
    is_guarded = table.row_of(_name_of(op)).is_composite  # Its kernel there is then the patch's.
    has_own = not is_guarded and internals.has_kernel(op, device.upper())
    return internals.has_kernel(op, _IMPLICIT) and not has_own


def call_of(op: OpOverload, args: Any, kwargs: Any) -> Call:
    if op.namespace == "aten" and not internals.takes_numbers_as_tensors(op):
        args = with_numbers_as_tensors(op, args)
    arguments = signature_of(op).bind(args, kwargs)
    is_ours = op.namespace == "torch_tiled" and "op" in arguments
    call = Call(op, arguments, arguments["op"] if is_ours else table.plain_name(_name_of(op)))
    call.name = table.base_name(_name_of(op))
    return call


def _dispatch(_: type, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if any(hasattr(each, "__tensor_flatten__") for each in types):
        return NotImplemented  # That subclass calls other ops, and those come back here.
    if (found := _in_a_loop(op, args, kwargs or {})) is not NotImplemented:
        return found
    call = call_of(op, args, kwargs or {})
    deferred = [each for each in call.tensors if isinstance(each, Deferred)]
    large = [each for each in deferred if is_large(each)]
    if _is_made_of_ops(op, deferred[0].device.type) and (large or op.is_view):
        # In inference mode, and within a rule, composite ops arrive whole.
        if op.namespace == "aten" and (whole := composite(call)):
            return whole()
        if op.is_view or not table.row_of(_name_of(op)).is_composite or "softmax" in call.name:
            return internals.run_kernel(
                op, _IMPLICIT, *with_numbers_as_tensors(op, args), **kwargs or {}
            )
    found = [each._storage.terms for each in deferred if each._storage.node is not None]
    if not found:
        return _on_built(call, deferred)
    terms = min(found)
    if not thread.is_handling_op:
        tape.abandon()
        thresholds.remember(terms, deferred[0].device)
    is_written = any(isinstance(each, Deferred) for each in _written(call))
    with writing if is_written else contextlib.nullcontext():
        if why := building.reason_to_build(call, deferred[0], is_written=is_written):
            with handling("gradient" if why == building.GRADIENT else call.label, terms):
                deferred[0]._storage.build(why)
            if any(map(is_large, call.tensors)):
                return call.stock()
        elif _is_view(op) or torch.Tag.inplace_view in op.tags:
            if (view := _view_by(call)) is not NotImplemented:
                return view
        elif large and all(map(_is_strided, call.tensors)) and (rule := _rule_of(op)):
            with handling(call.label, terms):
                if (results := _by_rule(rule, call)) is not NotImplemented:
                    return results
        return _by_torch(call, terms)


@cache
def _only_reads(op: OpOverload) -> bool:
    """Whether it neither writes to a tensor, nor can return a view of one."""
    signature, name = signature_of(op), table.base_name(_name_of(op))
    is_aliased = _is_view(op) or torch.Tag.inplace_view in op.tags or signature.written
    is_plain = op.namespace == "aten" and not internals.has_kernel(op, _IMPLICIT)
    return is_plain and not is_aliased and name not in building.MAKE_GRADIENTS


def _in_a_loop(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The short way for what a loop over rows does: it takes a slice, and then reads it."""
    tensor = args[0] if args else None
    if not isinstance(tensor, Deferred) or tensor._storage.node is None or tensor.requires_grad:
        return NotImplemented
    if op in _SLICINGS:
        found = _view(op, args, kwargs)
    elif _only_reads(op) and (values := tensor._storage.from_band(tensor)) is not None:
        others = with_numbers_as_tensors(op, args) if len(signature_of(op).tensors) > 1 else args
        found = internals.entry_of(op)(values, *others[1:], **kwargs)
    else:
        return NotImplemented
    tape.abandon()
    return found


def _written(call: Call) -> list[Tensor]:
    return tensors_in([call[name] for name in call.signature.written])


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _on_built(call: Call, deferred: list[Deferred]) -> Any:
    """Runs an op whose operands are all built. A checkpoint's second run defers them again, as its
    first did, or dropout would draw other numbers."""
    storage, is_plain = deferred[0]._storage, building.needs_plain_result(call)
    is_rerun = not thread.is_handling_op and storage.was_deferred_in_forward()
    if not is_plain and (call.name == "detach" or (is_rerun and _is_view(call.op))):
        view = _view_by(call)
        return _by_torch(call) if view is NotImplemented else view
    if is_plain or not is_rerun or _written(call) or deferred[0].nbytes <= storage.threshold:
        return _by_torch(call)
    with handling(call.label, storage.terms):
        again = wrap(node_of(deferred[0]), layout.storage_order(deferred[0]), is_large=True)

    def replaced(tensor: Tensor) -> Tensor:
        return again if tensor is deferred[0] else tensor

    return call.stock(
        **{name: map_tensors(replaced, each) for name, each in call.arguments.items()}
    )


def composite(call: Call) -> Callable[[], Any] | None:
    """For an op that is replaced above autograd, and has a large deferred operand."""
    rule = _rule_of(call.op) if table.row_of(_name_of(call.op)).is_composite else None
    return rule(call) if rule and any(map(is_large, call.tensors)) else None


def _view_by(call: Call) -> Any:
    if len(call.tensors) > 1 or call.name in ("set", "resize"):
        return NotImplemented
    named = {name: call[name] for name in call.signature.names[1:]}
    return _view(call.op, call.inputs[:1], named)


def _view(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Torch's own view op, on a meta tensor, gives the geometry."""
    tensor, is_in_place = args[0], signature_of(op).is_in_place
    storage = tensor._storage
    with internals.with_plain_keys():
        outline = storage.outline if storage.built is None else layout.on_meta(storage.built)
        like = internals.with_lazy_signs_of(tensor, outline.as_strided(*geometry_of(tensor)))
        found = internals.entry_of(op)(like, *args[1:], **kwargs)
        is_same_mode = tensor.is_inference() == torch.is_inference_mode_enabled()
        if op in _SLICINGS and is_same_mode:  # As in a loop over rows, which must be quick.
            return over_storage(storage, found, tensor.device)
        if any(each.dtype != tensor.dtype for each in tensors_in(found)):
            return NotImplemented
        with torch.inference_mode(tensor.is_inference()):  # A view shares its base's version.
            views = map_tensors(lambda each: over_storage(storage, each, tensor.device), found)
        if is_in_place:
            internals.set_geometry(tensor, views)
            tensor._is_hollow = True
    return tensor if is_in_place else views


def _by_rule(rule: Rule, call: Call) -> Any:
    destinations = [call[name] for name in call.signature.destinations]
    found = rule(call)
    if found is NotImplemented:
        return found
    statistics.record(call.label, "deferred", 0, False)
    if not destinations:
        return map_tensors(_settled, found)
    for destination, values in zip(destinations, tensors_in(found), strict=True):
        updates.assign(call, destination, values)
        building.build_if_it_holds_more(destination)
    return destinations[0] if len(destinations) == 1 else tuple(destinations)


def _settled(tensor: Tensor) -> Tensor:
    """A rule's result as its op returns it."""
    if not is_large(tensor):
        return read(tensor)
    building.build_if_it_holds_more(tensor)
    return tensor


def _by_torch(call: Call, terms: Terms | None = None) -> Any:
    """Small views are read, and written back. Anything else is built."""
    written = {id(each) for each in _written(call)}
    is_aliased = _is_view(call.op) or torch.Tag.inplace_view in call.op.tags
    plain: dict[int, Tensor] = {}
    copies: list[Deferred] = []

    def values_of(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Deferred) and id(tensor) not in plain:
            plain[id(tensor)] = stand_in_for(tensor)
        return plain.get(id(tensor), tensor)

    def stand_in_for(tensor: Deferred) -> Tensor:
        storage = tensor._storage
        if call.name == "set" and tensor is call.inputs[0] and len(call.inputs) > 1:
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        # An op from elsewhere, such as a collective, may write without saying so.
        is_foreign = call.op.namespace not in ("aten", "prims", "torch_tiled") and storage.fits()
        is_out = id(tensor) in written and not call.signature.is_in_place and storage.fits()
        if is_large(tensor) or is_aliased or is_foreign or is_out:
            storage.build()
        if id(tensor) in written and storage.node is not None:
            updates.check_writable(call, tensor)
            copies.append(tensor)
            if call.name in _OVERWRITING and sum(each is tensor for each in call.tensors) == 1:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        values = read(tensor)
        # `det` and `solve` factor the transpose of a contiguous A, and backward asks the original.
        if tensor is call.get("A") and values.dim() > 1 and not tensor.is_contiguous():
            return values.mT.contiguous().mT
        return values

    with handling(call.label, terms) if terms else internals.with_plain_keys():
        given = {name: map_tensors(values_of, value) for name, value in call.arguments.items()}
    plainly = Call(call.op, given, call.label)
    is_in_rule = terms is not None and thread.is_handling_op
    found = started(plainly, terms, None) if terms and is_in_rule else NotImplemented
    if found is NotImplemented:
        found = plainly.stock()
    wrappers = {}
    for tensor in _written(call):
        if isinstance(tensor, Deferred):
            wrappers[id(values := plain[id(tensor)])] = tensor
            if terms and any(tensor is each for each in copies):
                with handling(call.label, terms):
                    updates.assign(call, tensor, values)
            elif call.name == "set" or geometry_of(values) != geometry_of(tensor):
                adopt(tensor, values)
    return map_tensors(lambda each: wrappers.get(id(each), each), found) if wrappers else found


def operand_bytes(call: Call) -> int:
    ignores_self = call.name.startswith("new_") or call.get("beta") == 0
    tensors = call.tensors[1:] if ignores_self else call.tensors
    return sum(map(layout.distinct_bytes, {id(each): each for each in tensors}.values()))


def started(call: Call, terms: Terms, refused: list[int] | None) -> Any:
    """The deferred result of plain operands, or NotImplemented.

    `refused` gets the size of a result that outgrows its operands, but not the threshold.
    """
    may_start = start_of(_name_of(call.op)) and all(map(_is_strided, call.tensors))
    rule = _rule_of(call.op) if may_start else None
    if rule is None or call.signature.destinations:
        return NotImplemented
    # What no buffer can hold is deferred even if its operands are as large together.
    held = min(operand_bytes(call), facts_for(call.device).max_buffer_bytes - 1)
    with handling(call.label, terms):
        thread.start_above = max(thread.terms.threshold, held)
        try:
            found = rule(call)
        except NotLarge as small:
            if refused is not None and small.args[0] > held:
                refused += small.args
            return NotImplemented
        finally:
            thread.start_above = None
        if isinstance(found, Deferred):
            statistics.record(call.label, "deferred", 0, False)
    return found


def _build_before(overload: str) -> None:
    """For a composite op that takes the memory of its second operand, and calls no op on it."""
    stock = torch.library.get_kernel(f"aten::{overload}", internals.SUBCLASSES_KEY).call_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(args[1], Deferred):
            args[1].untyped_storage()
        with internals.without_function_modes():
            return stock(keys, *args, **kwargs)

    _library.impl(overload, kernel, internals.SUBCLASSES_KEY, with_keyset=True)


Deferred.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
internals.hide_from_dynamo(_dispatch)
_library = torch.library.Library("aten", "IMPL")
_build_before(internals.DATA_SETTER_CHECK)
_build_before("tensor_split.tensor_indices_or_sections")
