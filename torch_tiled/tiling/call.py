"""One call of an aten op, seen in the same way whether it is functional, in place or `out=`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals, table
from torch_tiled.common.tensors import map_tensors, tensors_in
from torch_tiled.errors import NoTileFits
from torch_tiled.internals import OpOverload, suggest_memory_format
from torch_tiled.table.layouts import layout_of
from torch_tiled.tiling import layout
from torch_tiled.tiling.context import device_of
from torch_tiled.tiling.results import allocate, require_room

WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class DoubtfulCall(NoTileFits):
    """Torch's meta kernel refuses it. Some are stricter than the real ones, so the CPU decides."""


class Signature:
    """What an overload's schema says."""

    def __init__(self, op: OpOverload) -> None:
        schema = internals.schema_of(op)
        arguments = schema.arguments
        self.names = [each.name for each in arguments]
        self.defaults = {each.name: each.default_value for each in arguments}
        self.positional = [each.name for each in arguments if not each.kwarg_only]
        self.outs = [each.name for each in arguments if each.is_out]
        self.inputs = [(each.name, str(each.type)) for each in arguments if not each.is_out]
        self.tensors = [name for name, kind in self.inputs if kind == "Tensor"]
        self.first = next((each.name for each in arguments if "Tensor" in str(each.type)), "")
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.is_in_place = self.written[:1] == self.names[:1]
        self.result_names = [each.name for each in schema.returns]
        # The arguments that are its results, if it allocates none.
        self.destinations = self.outs or self.names[: self.is_in_place and len(schema.returns)]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.names, args, strict=False)) | dict(kwargs)

    def call(self, op: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """The inverse of `bind`: passes each argument by position or by name, as the op wants."""
        named = {n: arguments[n] for n in self.names[len(self.positional) :] if n in arguments}
        return op(*(arguments[name] for name in self.positional), **named)

    def for_formulas(self, arguments: dict[str, Any]) -> dict[str, Any]:
        others = {"operands": list(arguments.values()), "first": arguments.get(self.first)}
        return arguments | others | ({"out": arguments[self.first]} if self.is_in_place else {})


signature_of = cache(Signature)


def with_numbers_as_tensors(op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
    """Torch shows Python the 0.5 of `x * 0.5` as a number, but takes only a tensor back.

    Each becomes a tensor on the host that promotes as the number would, as precisely as it can.
    """
    signature = signature_of(op)
    pairs = list(zip(signature.names, args, strict=False))
    if not any(type(value) in WIDEST and name in signature.tensors for name, value in pairs):
        return args
    like = max(tensors_in(args), key=Tensor.dim, default=0)

    def as_tensor(number: complex) -> Tensor:
        dtype = torch.result_type(like, number)
        precise = torch.tensor(number, dtype=WIDEST[type(number)], device="cpu")
        return precise if torch.result_type(like, precise) == dtype else precise.to(dtype)

    return [as_tensor(v) if type(v) in WIDEST and n in signature.tensors else v for n, v in pairs]


@cache
def form_of(op: OpOverload, *, with_outs: bool) -> OpOverload | None:
    """The functional or `out=` overload that takes the same inputs."""
    packet = getattr(torch.ops.aten, table.base_name(internals.name_of(op)), None)
    for name in packet.overloads() if packet else ():
        other = getattr(packet, name)
        found = signature_of(other)
        if found.inputs == signature_of(op).inputs and bool(found.outs) == with_outs:
            return other
    return None


class Call:
    def __init__(self, op: OpOverload, arguments: dict[str, Any], label: str) -> None:
        self.op, self.signature, self.arguments = op, signature_of(op), arguments
        self.name = table.base_name(internals.name_of(op))
        self.label = label  # For messages and `stats()`.

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    @property
    def inputs(self) -> list[Any]:
        """The arguments in their order, without those of `out=`."""
        return [self.arguments[name] for name, _ in self.signature.inputs]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in([*self.arguments.values()])

    @property
    def inputs_that_are_tensors(self) -> dict[str, Tensor]:
        named = ((name, self.arguments[name]) for name, _ in self.signature.inputs)
        return {name: value for name, value in named if isinstance(value, Tensor)}

    @property
    def device(self) -> torch.device:
        """Scalars on the host may come along to a GPU, and so may one side of a copy."""
        devices = [device_of(each) for each in self.tensors]
        first = self.get("device") or (devices[0] if devices else torch.device("cpu"))
        return next((each for each in devices if each.type != "cpu"), first)

    def stock(self, /, **changes: Any) -> Any:
        """Calls the same overload again."""
        return self._invoke(self.op, changes)

    def functional(self, /, **changes: Any) -> Any:
        """Calls the overload that allocates its results."""
        return self._invoke(self.functional_form, changes)

    @property
    def functional_form(self) -> OpOverload:
        return form_of(self.op, with_outs=False) or self.op

    def replace(self, /, **changes: Any) -> "Call":
        """The same call with other inputs, and the same results."""
        other = Call(self.op, self.arguments | changes, self.label)
        other.results = self.results
        return other

    def without_tensors(self) -> "Call":
        """To be called later with others, without keeping these alive."""
        kept = {n: None if isinstance(each, Tensor) else each for n, each in self.arguments.items()}
        return Call(self.op, kept, self.label)

    def compute_into(self, results: Sequence[Tensor | None], /, **changes: Any) -> None:
        """Calls the op so that `results` get its results, with no copy if it can."""
        into = self.op if self.signature.destinations else self._direct_form
        if into is not None and all(result is not None for result in results):
            names = signature_of(into).destinations
            self._invoke(into, changes | dict(zip(names, results, strict=True)))
            return
        found = self.functional(**changes)
        for result, values in zip(results, found if len(results) > 1 else [found], strict=True):
            if result is not None:
                result.copy_(values)

    @cached_property
    def _direct_form(self) -> OpOverload | None:
        form = form_of(self.op, with_outs=True)
        return form if form and internals.has_kernel(form, self.device.type.upper()) else None

    def by_kernel(self, key: str) -> Any:
        """Calls the kernel that the overload has at a dispatch key."""
        return self._invoke(self.op, {}, partial(internals.run_kernel, self.op, key))

    def _invoke(self, op: OpOverload, changes: Mapping[str, Any], entry: Any = None) -> Any:
        return signature_of(op).call(entry or op, {**self.arguments, **changes})

    def without_data(self, stand_in: Callable[[Tensor], Tensor] = layout.on_meta) -> "Call":
        """The call for a dry run: on meta tensors, it computes, allocates and draws nothing."""
        arguments = {name: map_tensors(stand_in, each) for name, each in self.arguments.items()}
        changes = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
        arguments |= {name: each for name, each in changes.items() if name in arguments}
        return Call(self.op, arguments, self.label)

    @cached_property
    def results(self) -> list[Any]:
        """Where the results go, as torch's meta kernel shapes them after checking the call."""
        try:
            found = self.without_data().stock()
        except NotImplementedError:
            raise NoTileFits("torch cannot tell the shape of its result") from None
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            raise DoubtfulCall(f"torch's check of it says {str(error)!r}") from error
        return self.results_like(found if isinstance(found, (tuple, list)) else [found])

    def results_like(self, models: Sequence[Any]) -> list[Any]:
        if not self.signature.destinations:
            return [None if model is None else self.allocate(model) for model in models]
        destinations = [self[name] for name in self.signature.destinations]
        for out, model in zip(destinations, models, strict=True):
            if out.shape != model.shape:
                require_room(self.label, model.shape, out.dtype, self.device)
                out.resize_(model.shape).as_strided_(model.shape, self._laid_out(model).stride())
        return destinations

    def allocate(self, model: Tensor) -> Tensor:
        """An uninitialized result like `model`, unless the op's kernel lays it out otherwise."""
        model = self._laid_out(model)
        order = layout.storage_order(model)
        dense = allocate(self.label, [model.shape[dim] for dim in order], model.dtype, self.device)
        strides = [dense.stride(order.index(dim)) for dim in range(model.dim())]
        return dense.as_strided_(model.shape, model.stride() if layout.is_dense(model) else strides)

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The same, where a contiguous tensor is the model."""
        return self.allocate(torch.empty(shape, dtype=dtype, device="meta"))

    def memory_format(self, ndim: int) -> torch.memory_format:
        """Of a result, if the op's kernel has one for it."""
        kind, plain = layout_of(self.name, self.device.type), torch.contiguous_format
        if kind != "channels":
            return plain if kind == "contiguous" else torch.preserve_format
        images = tensors_in([self.get(name) for name in ("self", "input", "weight")])
        forms = (suggest_memory_format(each) for each in images if each.dim() == ndim)
        return next((each for each in forms if each != plain), plain)

    def _laid_out(self, model: Tensor) -> Tensor:
        kind, first = layout_of(self.name, self.device.type), self.get(self.signature.first)
        like = partial(torch.empty_like, dtype=model.dtype, device="meta")
        if kind == "first" and first.shape == model.shape and not layout.is_expanded(first):
            return like(first)
        if kind == "columns" and model.dim() == first.dim():
            return like(model.mT, memory_format=torch.contiguous_format).mT
        return like(model, memory_format=self.memory_format(model.dim())) if kind else model
