"""`Deferred`, and the ways between tensors and nodes."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.deferring.graph import passes, views
from torch_tiled.deferring.graph.node import Leaf, Node
from torch_tiled.deferring.graph.pointwise import applied
from torch_tiled.deferring.graph.views import Geometry
from torch_tiled.deferring.storage import Storage
from torch_tiled.deferring.thresholds import Terms, thread
from torch_tiled.errors import ResultTooLargeError
from torch_tiled.tiling import layout, statistics
from torch_tiled.tiling.context import flag, plain_ops, state

_OWN_ATTRIBUTES = "_storage", "_is_hollow", "_materialized"


class NotLarge(Exception):
    """A call with no deferred operand has turned out to have a result that is not deferred."""


def _on_values(name: str, *, only_reads: bool = False) -> Any:
    """A method that takes a tensor's memory, or calls it with dispatch to Python switched off."""

    def method(self: "Deferred", *args: Any, **kwargs: Any) -> Any:
        return getattr(self._exposed(name.strip("_"), only_reads=only_reads), name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """A tensor that has no memory, unless an op without a rule has had to build it."""

    __module__ = "torch_tiled"
    __torch_function__ = internals.no_torch_function
    _storage: Storage
    _is_hollow: bool
    _materialized: Callable[[], Tensor | None] = staticmethod(lambda: None)

    def materialize(self) -> Tensor:
        """A plain tensor with its values and its gradient. The two then share their memory."""
        if (plain := self._materialized()) is None or plain.requires_grad != self.requires_grad:
            if self._build_unless_small("materialize"):
                plain = torch.ops.aten.alias(self)
                self._materialized = weakref.ref(plain)
            else:
                plain = self.clone()
        return plain

    def _build_unless_small(self, label: str) -> bool:
        """False for a small view of a result that has no room."""
        if self._storage.node is not None:
            with handling(label, self._storage.terms):
                try:
                    self._storage.build("its memory is needed")
                except ResultTooLargeError:
                    if is_large(self):
                        raise
                    return False
        return True

    def _exposed(self, label: str, *, only_reads: bool = False) -> Tensor:
        """The values, without their history."""
        is_copied = only_reads and not is_large(self) and self._storage.node is not None
        if is_copied or not self._build_unless_small(label):
            with handling(label, self._storage.terms):
                values = read(self)
        else:
            values = built_view(self)
        return values.requires_grad_(self.requires_grad and not values.is_inference())

    def numpy(self, *, force: bool = False) -> Any:
        array = self._exposed("numpy").numpy(force=force)
        if self._storage.node is not None:  # It is a copy, so a write to it would be lost.
            array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        if is_large(self):
            return f"Deferred(shape={[*self.shape]}, dtype={self.dtype}, device='{self.device}')"
        return repr(self._exposed("repr", only_reads=True))

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if not self.dim() else object.__format__(self, form)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return Tensor.__deepcopy__(self, memo)  # It raises.
        plain = self._exposed("deepcopy")
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES})
        plain.grad = self.grad
        return copy.deepcopy(plain, memo)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: Any = None) -> Tensor:
        """A compiled backward asks this of a gradient that it expected to be plain."""
        return self.materialize()

    def as_subclass(self, cls: Any) -> Any:
        return self.materialize().as_subclass(cls)

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> torch.UntypedStorage:
        if self._storage.node is not None:
            with handling("data_ptr", self._storage.terms):
                self._storage.build("its memory is needed")
        return built_view(self).untyped_storage()

    __reduce_ex__, __dlpack__, apply_ = map(_on_values, ["__reduce_ex__", "__dlpack__", "apply_"])
    tolist, __float__, __complex__, __int__, __index__, __bool__ = (
        _on_values(name, only_reads=True)
        for name in ("tolist", "__float__", "__complex__", "__int__", "__index__", "__bool__")
    )

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        adopt(self, built_view(values) if isinstance(values, Deferred) else values.detach())

    def _become_parameter(self, is_parameter: bool) -> None:
        """`Parameter(tensor)` marks an alias of a subclass so. It becomes a true one instead."""
        kind = sys._getframe(1).f_locals.get("cls", torch.nn.Parameter)  # It may be a subclass.
        plain = torch.nn.Parameter.__new__(kind, self._exposed("Parameter"), self.requires_grad)
        internals.swap_tensors(self, plain)

    _is_param = property(lambda self: False, _become_parameter)


@contextmanager
def handling(label: str, terms: Terms) -> Iterator[None]:
    """The scope of one op. Ops within it count as its work, and see no autograd or autocast."""
    if thread.is_handling_op:
        yield
        return
    tally = state.taken_over or statistics.Tally(label)
    is_outermost, thread.terms, thread.line = state.taken_over is None, terms, None
    try:
        thread.borrowed = []
        with (
            internals.with_plain_keys(),
            internals.without_function_modes(),
            plain_ops(flag("taken_over", tally)),
        ):
            yield
            for leaf in filter(None, [each() for each in thread.borrowed]):
                leaf.own()
    finally:
        thread.borrowed = None
        if is_outermost and (tally.jobs or tally.has_built):
            route = "materialized" if tally.has_built else "deferred"
            statistics.count_call(label, route, tally.tiles, tally.was_cut)


def over_storage(storage: Storage, like: Tensor, device: torch.device) -> Deferred:
    """A view with the geometry of `like`."""
    tensor = internals.hollow_tensor(Deferred, like, device)
    tensor._storage = storage
    tensor._is_hollow = True
    return internals.with_lazy_signs_of(like, tensor)


def adopt(tensor: Deferred, values: Tensor) -> None:
    """Makes it a view of the memory of a plain tensor."""
    tensor._storage, tensor._materialized = Storage(None, built=values), lambda: None
    internals.set_geometry(tensor, values)
    tensor._is_hollow = False


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def built_view(tensor: Deferred) -> Tensor:
    assert tensor._storage.built is not None
    with internals.below_views():
        view = tensor._storage.built.as_strided(*geometry_of(tensor))
    for each in tensor, tensor._base:  # With real memory, even C++ may read them.
        if isinstance(each, Deferred) and each._is_hollow and each._storage is tensor._storage:
            internals.share_storage(each, view)
            each._is_hollow = False
    return internals.with_lazy_signs_of(tensor, view)


def is_large(tensor: Any) -> bool:
    """Whether it is deferred, and too large to be read at once."""
    if not isinstance(tensor, Deferred) or tensor._storage.node is None:
        return False
    return tensor.numel() * tensor.itemsize > tensor._storage.threshold


def _stored_node(tensor: Deferred, node: Node) -> Node:
    node = views.viewed(node, geometry_of(tensor))
    for has_sign, name in (tensor.is_conj(), "conj_physical"), (tensor.is_neg(), "neg"):
        node = applied(name, node) if has_sign else node
    return node


def read(tensor: Tensor) -> Tensor:
    """The values of a plain, built or small tensor. Those of a small view are a copy."""
    if not isinstance(tensor, Deferred):
        return tensor
    if (stored := tensor._storage.node) is None:
        return built_view(tensor)
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if (found := tensor._storage.from_band(tensor)) is None:
        tensor._storage.read_ahead(int(tensor.storage_offset()), layout.span(tensor))
    if found is not None or (found := tensor._storage.from_band(tensor)) is not None:
        return found.clone()
    node, order = _stored_node(tensor, stored), layout.storage_order(tensor)
    return passes.dense(views.permuted(node, order)).permute(layout.inverse(order))


def node_of(tensor: Tensor, beside: Sequence[Any] = ()) -> Node:
    """A plain tensor is copied at the end of the op, if a deferred result still needs it.

    A small view is computed now, unless the op has a large one of the same storage `beside` it.
    """
    stored = tensor._storage.node if isinstance(tensor, Deferred) else None
    large = (each._storage for each in list[Any]([tensor, *beside]) if is_large(each))
    if isinstance(tensor, Deferred) and stored is not None and tensor._storage in large:
        return _stored_node(tensor, stored)
    values = read(tensor)
    leaf = Leaf(values.detach().resolve_conj().resolve_neg())
    if stored is None and thread.borrowed is not None:
        thread.borrowed.append(weakref.ref(leaf))
    return leaf


def wrap(node: Node, order: Sequence[int] | None = None, *, is_large: bool = False) -> Deferred:
    """`order` is that of the dimensions in memory."""
    order = range(len(node.shape)) if order is None else order
    stored = views.permuted(node, order)
    storage = Storage(stored, node.shape, is_large=is_large)
    like = storage.outline.view(stored.shape).permute(layout.inverse(order))
    return over_storage(storage, like, node.device)


def lift(tensor: Tensor) -> Tensor:
    """The tensor as a deferred one, so that a large result of it is deferred too."""
    return tensor if is_large(tensor) else wrap(node_of(tensor))


def results(nodes: Sequence[Node], order: Sequence[int] | None = None) -> list[Tensor]:
    """Nodes of one shape, as an op returns them: deferred if they are over the threshold."""
    nbytes = max(node.nbytes for node in nodes)
    if thread.start_above is not None:
        least, thread.start_above = thread.start_above, None
        if nbytes <= least:
            raise NotLarge(nbytes)
    if nbytes > thread.terms.threshold:
        return [wrap(node, order, is_large=True) for node in nodes]
    order = range(len(nodes[0].shape)) if order is None else order
    shape = [nodes[0].shape[dim] for dim in order]
    outs = [torch.empty(shape, dtype=each.dtype, device=each.device) for each in nodes]
    outs = [out.permute(layout.inverse(order)) for out in outs]
    passes.fill(outs, nodes, is_summed=nodes[0].sums_windows, uncut=nodes[0].uncut)
    return outs


def result(node: Node, order: Sequence[int] | None = None) -> Tensor:
    return results([node], order)[0]


def result_like(node: Node, operands: Sequence[Tensor], order: Sequence[int] | None) -> Tensor:
    """It is deferred, whatever its dtype, if it has the shape of a large operand."""
    if any(is_large(each) and each.shape == node.shape for each in operands):
        return wrap(node, order, is_large=True)
    return result(node, order)
