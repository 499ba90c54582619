"""Runs any op on the values that a packed tensor stands for.

A read gives a dense result, new values are quantized, and an update makes the tensor dense. A view
as a dense copy would swallow a write, so it stays a `ValuesView`, which refuses one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.shared.nf4_layout import Packed
from torch_tiled.common.tensors import tensors_in
from torch_tiled.internals import pytree
from torch_tiled.ops import nf4 as ops
from torch_tiled.quant.nf4.updates import Placeholder
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import signature_of

_IGNORING_OLD_VALUES = ("aten::copy_", "aten::fill_", "aten::zero_")  # Beside the random ones.


class StandIn(Placeholder):
    """A tensor with no storage of its own, whose values are decoded when an op needs them."""

    def _packed(self) -> Packed:
        """The data that its strides and offset count from."""
        raise NotImplementedError

    def _dense(self) -> Tensor:
        """A copy of the values. Only those from the first to the last in use are decoded."""
        if self._contents.dense is not None:
            return self._current().clone()
        count = layout.span(self)
        window = self._packed().window(int(self.storage_offset()), count)
        flat = ops.dequantize("dequantize", *window, [count], self.dtype)
        return flat.as_strided(self.shape, self.stride())

    def _check_can_be_dense(self) -> None:
        raise NotImplementedError

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return run_on_values(func, args, kwargs)

    # Torch's own would crash on the memory that is not there.

    def apply_(self, *_: Any) -> NoReturn:
        raise refusal("apply_")

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise refusal("DLPack, which shares memory")


class ValuesView(StandIn):
    """A read-only view of an NF4 weight's values, with any strides, such as `weight.T`."""

    _source: Packed

    @staticmethod
    def __new__(cls: type, base: StandIn, like: Tensor) -> Any:
        geometry = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(base.is_inference()):  # A view is of the same kind as its base.
            view = internals.make_wrapper(cls, *geometry, dtype=base.dtype, device=base.device)
        view._source, view._contents, view._start = base._packed(), base._contents, base._start
        return view

    def _packed(self) -> Packed:
        return self._source

    # These of torch's methods reach for the storage, and never get dispatched.

    def tolist(self) -> Any:
        return self._dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._dense().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._dense())

    def __format__(self, specification: str) -> str:
        return format(self._dense(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    __torch_function__ = internals.no_torch_function


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"NF4Tensor does not support {what}. Nothing was written. Call dequantize() for a dense "
        "tensor, or quant.linears_to_dense(model) for dense layers."
    )


def run_on_values(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # Inference mode hands over composite ops, such as `to`, that autograd takes apart.
    result = func.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result
    # A tracer needs no view: it has turned each write through one into a write to the base.
    if func.is_view and isinstance(args[0], StandIn) and type(args[0]._packed().codes) is Tensor:
        return _view(func, args, kwargs)

    arguments = signature_of(func).bind(args, kwargs)
    written = tensors_in([arguments[name] for name in signature_of(func).written])
    targets = [each for each in written if isinstance(each, StandIn)]
    if any(isinstance(each, ValuesView) for each in targets):
        raise refusal(f"writing through a strided view, as {func} would")
    if targets and torch.Tag.inplace_view in func.tags:
        raise refusal(f"{func}, which changes its shape or its storage")
    # Such are torch.distributed's ops, whose schemas do not say what they write.
    schema = internals.schema_of(func)
    if schema.name.endswith("_") and not schema.is_mutable:
        raise refusal(str(func))
    if targets and not (ignores_old_values(func) or targets[0].is_meta):
        return run_as_update(targets, func, args, kwargs)

    values = {}
    for each in tensors_in([*arguments.values()]):
        if isinstance(each, StandIn) and id(each) not in values:
            values[id(each)], each._contents.was_read = each._dense(), True
    args, kwargs = pytree.tree_map_only(StandIn, lambda each: values[id(each)], (args, kwargs))
    result = func(*args, **kwargs)
    for target in targets:
        target.copy_(values[id(target)])
    originals = {id(values[id(target)]): target for target in targets}
    return pytree.tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def run_as_update(
    targets: Sequence[StandIn], func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Makes the targets dense and runs the op. If that fails, they stay packed."""
    try:
        for target in targets:
            target._check_can_be_dense()
            with torch.inference_mode(target.is_inference()), torch.no_grad():
                target._contents.dense = target._dense().view(-1)
        return Placeholder.__torch_dispatch__(func, (), args, kwargs)
    except BaseException:
        for target in targets:
            target._contents.dense = None
        raise


def ignores_old_values(func: Any) -> bool:
    name, is_random = internals.schema_of(func).name, torch.Tag.nondeterministic_seeded in func.tags
    return name in _IGNORING_OLD_VALUES or (is_random and name.endswith("_"))


def _view(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    base, *others = args
    storage = torch.empty(2 * len(base._packed().codes), dtype=base.dtype, device="meta")
    empty = storage.as_strided(base.shape, base.stride(), base.storage_offset())

    def view(like: Tensor) -> Tensor:
        if like.dtype != base.dtype:
            raise refusal("a view of another dtype, as its bits are not those of its values")
        return ValuesView(base, like)

    return pytree.tree_map_only(Tensor, view, func(empty, *others, **kwargs))
