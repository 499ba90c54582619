"""`Deferred`: it hands each torch function to a rule, and materializes for those that have none."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring import checkpoints, passes, rules, spellings, unfolding, views
from torch_tiled.deferring.recipe import Recipe, Step, is_plain, recording
from torch_tiled.deferring.rules import Call, Written
from torch_tiled.deferring.storage import Alias, Storage, View
from torch_tiled.internals import hide_from_dynamo, pytree
from torch_tiled.tiling import layout

# Each step is computed again for every pass, so a loop that keeps adding steps must end somewhere.
_MOST_NODES = 256


class Deferred(Tensor):
    """A result that has a shape, a dtype and a recipe for any block, but takes no memory.

    Only ops inside `torch_tiled.deferred()` make one. Use it as any tensor.
    """

    __module__ = "torch_tiled"

    _shared: Storage
    _view: View
    _recipe: Recipe | None
    _dense: Tensor | None  # Once it is set, this object only stands for it.
    _origin: Any  # The `grad_fn` that we gave it.
    _was_bypassed: bool  # Some gradient flows straight to its leaves.

    def materialize(self) -> Tensor:
        """The values as a plain tensor, which is built once and carries the gradient.

        Raises:
            ResultTooLargeError: If the device has no room for it.
        """
        with internals.without_function_modes():
            _catch_up("materialize", self)
            return _values_of("materialize", self)

    def __repr__(self) -> str:  # type: ignore[override]
        if self._is_small():
            return repr(self.materialize())
        return f"Deferred(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return (
            format(self.materialize(), spec) if self._is_small() else object.__format__(self, spec)
        )

    def _is_small(self) -> bool:
        return self._dense is not None and self._dense.nbytes <= self._shared.recipe.budget

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return handle(spellings.plain_call(func, args, kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only C++ gets here, and autograd has then been dealt with."""
        with torch.overrides.enable_reentrant_dispatch():
            args, kwargs = pytree.tree_map_only(
                cls, lambda x: x.materialize().detach(), (args, kwargs)
            )
        return func(*args, **(kwargs or {}))


@cache
def intercept_data_setter() -> torch.library.Library:
    """`plain.data = deferred` takes its memory, and only this op gives a chance to build it."""
    op = internals.find_op(internals.DATA_SETTER_CHECK)

    def kernel(target: Tensor, source: Tensor) -> Any:
        with internals.without_function_modes():
            if isinstance(source, Deferred):
                source.data = source.materialize()
            return internals.run_kernel(op, "CompositeImplicitAutograd", target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, internals.SUBCLASSES_KEY)
    return library


def wrap(recipe: Recipe) -> Deferred:
    return _over(Storage(recipe), View(views.outline_of(recipe)), recipe)


def handle(call: Call, budget: int | None = None) -> Any:
    """With a budget, the call may also defer a product of its own."""
    tensors = [
        each for each in pytree.tree_leaves((call.args, call.kwargs)) if isinstance(each, Deferred)
    ]
    with internals.without_function_modes():
        if spellings.asks_about_shape(call) and tensors[0]._dense is None:
            if not isinstance(call.func, internals.OpOverload):
                return call.run()
            with recording():  # In inference mode, even such an op goes to `__torch_dispatch__`.
                return call.run()
        if call.name == internals.SET_ON_NEW_HISTORY and tensors[0].grad_fn != tensors[0]._origin:
            _adopt_history("mark_dirty", tensors[0], is_write=True)
        for tensor in tensors:
            _catch_up(call.name, tensor, is_thorough=not spellings.may_be_view(call))
        result = _by_rule(call, tensors, budget)
        if result is not NotImplemented:
            is_recorded = torch.is_grad_enabled() and getattr(result, "requires_grad", True)
            for tensor in tensors:
                tensor._was_bypassed |= tensor.requires_grad and is_recorded
            return result
        _check_gradient_is_whole(call)
        if (call.name, call.func.__name__) == ("data", "__get__") and _is_built_alone(tensors[0]):
            call = Call(Tensor.detach, call.args, {})  # Its writes count, so the whole gets them.
    # A product is not taken apart, so that it can be deferred once its factors are built.
    is_product = budget and call.name != "cosine_similarity"
    if not (is_product or all(map(_is_built, tensors)) or spellings.may_be_view(call)):
        result = unfolding.unfold(call)
        if result is not NotImplemented:
            return result
    with internals.without_function_modes():
        op = unfolding.outermost.get() or call.name
        dense = {id(tensor): _values_of(op, tensor) for tensor in tensors}
        before = [_state_of(each) for each in dense.values()]
    plain = call.replacing(Deferred, lambda tensor: dense[id(tensor)])
    result = handle(plain, budget) if is_product and tensors else plain.run()
    with internals.without_function_modes():
        if before != [_state_of(each) for each in dense.values()]:
            for tensor in tensors:
                tensor._shared.take_in_writes(call.name, tensor._view)
                _spread_write(call.name, tensor._shared)
        for tensor in tensors:
            values = dense[id(tensor)]
            if result is values:
                return tensor
            if _shares_memory(result, values):
                return _lend(tensor._shared, tensor._view, result)
            if type(result) is tuple and all(_shares_memory(each, values) for each in result):
                return tuple(_lend(tensor._shared, tensor._view, each) for each in result)
    return result


hide_from_dynamo(handle)


def _shares_memory(result: Any, values: Tensor) -> bool:
    is_ordinary = type(result) is Tensor and is_plain(result) and internals.has_storage(result)
    return is_ordinary and result.untyped_storage() is values.untyped_storage()


def _lend(shared: Storage, view: View, values: Tensor) -> Tensor:
    """Only one plain tensor may stand for an element, or a write to it would miss the other."""
    return _over(shared, view, None, values) if shared.has_twin(view, values) else values


def _by_rule(call: Call, tensors: list[Deferred], budget: int | None) -> Any:
    if internals.is_transforming() or (budget is None and all(map(_is_built, tensors))):
        return NotImplemented
    if spellings.may_be_view(call) and isinstance(call.args[0], Deferred):
        result = NotImplemented if _is_built(call.args[0]) else _view_of(call)
        if result is not NotImplemented:
            return result

    def operand(tensor: Deferred) -> Recipe | Tensor:
        if _is_built(tensor) or tensor._recipe is None:
            return _values_of(call.name, tensor)
        return tensor._recipe if torch.is_grad_enabled() else tensor._recipe.detached()

    operands = {id(tensor): operand(tensor) for tensor in tensors}
    result = rules.apply(call.replacing(Deferred, lambda tensor: operands[id(tensor)]), budget)
    recipe = result.recipe if isinstance(result, Written) else result
    if not isinstance(recipe, Recipe):
        return result
    if len(recipe.nodes()) > _MOST_NODES:
        return NotImplemented
    target = result.target if isinstance(result, Written) else result
    same = next((tensor for tensor in tensors if operands[id(tensor)] is target), None)
    if same is None:
        return wrap(recipe)
    return _write(call.name, same, recipe) if isinstance(result, Written) else same


def _view_of(call: Call) -> Any:
    """Torch works the view out on the meta device."""
    tensor, *others = call.args
    if call.name == "diagonal":
        return _diagonal_of(call)
    if any(isinstance(each, (Tensor, bool)) for each in pytree.tree_leaves((others, call.kwargs))):
        return NotImplemented
    outline, shared = tensor._view.outline, tensor._shared
    found = call.func(outline, *others, **call.kwargs)
    if found is outline:
        return tensor
    parts = [found] if isinstance(found, Tensor) else list(found)
    if any(part.dtype != outline.dtype or part.is_conj() for part in parts):
        return NotImplemented
    alias = _alias_for(call)
    if parts[0].untyped_storage() is not outline.untyped_storage():  # A reshape that must copy.
        order = layout.storage_order(found) if call.name == "contiguous" else range(outline.dim())
        recipe = tensor._recipe.detached() if alias else tensor._recipe
        shared, alias = Storage(recipe.laid_out(order)), None
    results = []
    for part in parts:
        view = View(part, alias)
        # Of many parts, each may be small although together they are everything.
        is_small = part.nbytes <= shared.recipe.budget and part.numel() < outline.numel()
        if (is_small and len(parts) == 1) or not (part.dim() and part.numel()):
            results.append(_lend(shared, view, shared.excerpt(view, shared.read(call.name, view))))
        elif recipe := shared.recipe_of(view):
            results.append(_over(shared, view, recipe))
        else:
            results.append(_lend(shared, view, shared.values_of(call.name, view)))
    return results[0] if isinstance(found, Tensor) else type(found)(results)


def _diagonal_of(call: Call) -> Any:
    tensor, *others = call.args
    view = View(call.func(tensor._view.outline, *others, **call.kwargs), _alias_for(call))
    found = rules.apply(call.replacing(Deferred, lambda tensor: tensor._recipe), None)
    if found is NotImplemented:
        return found
    shared = tensor._shared
    return _lend(shared, view, shared.excerpt(view, shared.copy_like(call.name, view, found)))


def _alias_for(call: Call) -> Alias | None:
    is_detaching = call.name in ("detach", "data") or not torch.is_grad_enabled()
    return Alias() if is_detaching else call.args[0]._view.alias


def _write(op: str, tensor: Deferred, recipe: Recipe) -> Any:
    """An in-place op stays deferred if it covers the result."""
    shared, outline = tensor._shared, tensor._view.outline
    order = layout.storage_order(outline)
    if tensor._view.alias and recipe.requires_grad:
        return NotImplemented
    if outline.nbytes != shared.recipe.nbytes or not outline.permute(order).is_contiguous():
        return NotImplemented
    if shared.recipe.requires_grad and (tensor._view.alias or not torch.is_grad_enabled()):
        before: Any = tensor._recipe
        root = before.root.operands[0] if tensor._view.alias else before.root  # Not detached.
        recipe = replace(before, root=root).then(_with_values, recipe)
    shared.recipe = recipe.laid_out(order)
    _spread_write(op, shared)
    return tensor


def _with_values(history: Tensor, values: Tensor) -> Tensor:
    """What a write that autograd does not see leaves behind."""
    result = torch.broadcast_tensors(history, values)[0].clone()
    result.detach().copy_(values)
    return result


def _over(
    shared: Storage, view: View, recipe: Recipe | None, values: Tensor | None = None
) -> Deferred:
    with recording():
        like = view.outline if values is None else values
        tensor: Deferred = internals.hollow_tensor(Deferred, like, shared.recipe.device)
        if values is not None:
            tensor.data = values.detach()  # So that C++ can read it, as it could the plain view.
    tensor._shared, tensor._view, tensor._recipe = shared, view, recipe
    tensor._dense, tensor._origin, tensor._was_bypassed = values, None, False
    shared.tensors[id(tensor)] = tensor
    _link(tensor)
    return tensor


def _link(tensor: Deferred) -> None:
    """Gives it a real `grad_fn`, for a custom `autograd.Function`, which passes every rule by."""
    if tensor.grad_fn is not tensor._origin:
        return
    with recording():
        if tensor._dense is None and tensor._recipe is not None:
            passes.attach("materialize", tensor._recipe, tensor)
        elif tensor._dense is not None and tensor._dense.requires_grad:
            _Follow.apply(tensor, tensor._dense)
    tensor._origin = tensor.grad_fn


class _Follow(torch.autograd.Function):
    """Makes the gradient of a tensor go to another that has the same values."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leader: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]


def _is_built(tensor: Deferred) -> bool:
    return tensor._dense is not None or tensor._shared.dense is not None


def _is_built_alone(tensor: Deferred) -> bool:
    own, whole = tensor._dense, tensor._shared.dense
    return own is not None and (whole is None or not _shares_memory(own, whole))


def _values_of(op: str, tensor: Deferred) -> Tensor:
    if tensor._dense is None:
        shared, view = tensor._shared, tensor._view
        with internals.outside_transforms(), internals.keeping_version(tensor):
            values = shared.read(op, view)
            tensor._dense = values if shared.dense is not None else shared.excerpt(view, values)
            _link(tensor)
    return tensor._dense


def _catch_up(op: str, tensor: Deferred, is_thorough: bool = True) -> None:
    """With what has happened where no rule could see it."""
    for rerun in checkpoints.reruns():
        rerun.remember(tensor, "_recipe", "_dense")
        rerun.remember(tensor._shared, "recipe", "dense", "aliases")
        for node in tensor._recipe.nodes() if tensor._recipe else ():
            if isinstance(node, Step):
                rerun.remember(node, "operands")  # A search adds to them.
    if tensor._shared.take_in_writes(op, tensor._view if is_thorough else None):
        _spread_write(op, tensor._shared)
    if tensor.grad_fn is not tensor._origin:
        _adopt_history(op, tensor, is_write=False)


def _adopt_history(op: str, tensor: Deferred, *, is_write: bool) -> None:
    """A custom `autograd.Function` has returned it, so the gradient of its values must go there."""
    with recording(), internals.keeping_version(tensor):
        values = _values_of(op, tensor)
        tensor._dense = _Follow.apply(values if is_write else values.data, tensor)
        tensor._origin = tensor.grad_fn
        if is_write:
            tensor._shared.take_in_writes(op, None)
            _spread_write(op, tensor._shared)


def _spread_write(op: str, shared: Storage) -> None:
    for tensor in list(shared.tensors.values()):
        if not _is_built(tensor):
            tensor._recipe = shared.recipe_of(tensor._view)
        if shared.dense is not None or tensor._recipe is None:
            _values_of(op, tensor)
        _link(tensor)
    shared.update_excerpts(op)


def _state_of(tensor: Tensor) -> tuple[int, bool]:
    return 0 if tensor.is_inference() else internals.version_of(tensor), tensor.requires_grad


def _check_gradient_is_whole(call: Call) -> None:
    for tensor in pytree.tree_leaves(spellings.gradients_wanted(call)):
        if isinstance(tensor, Deferred) and tensor._was_bypassed:
            raise RuntimeError(
                f"{call.name}: this deferred result has no gradient of its own, since ops have "
                "used it block by block. Call materialize() on it before those ops."
            )
