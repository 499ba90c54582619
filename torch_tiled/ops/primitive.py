"""Makes a tiled computation a citizen of torch: autograd, torch.func, torch.compile and `out=`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torch_tiled import internals
from torch_tiled.common import lazy, tape
from torch_tiled.ops import destination, repeats
from torch_tiled.tiling import aliasing, allocate, device_of, inside_op, layout
from torch_tiled.tiling.context import state

_library = torch.library.Library("torch_tiled", "DEF")


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class Primitive:
    """Describes an op whose arguments are already checked. An `Operator` makes it callable.

    The first argument is always `op`, the name that messages and `stats()` use. Results live on
    the device of the first tensor. `backward` and `jvp` are optional, and mean what they do in a
    `torch.autograd.Function`. Their `ctx` has the `saved` tensors, and the arguments that are no
    tensors as attributes.
    """

    schema: str  # Such as "(str op, Tensor x) -> Tensor". Torch omits an argument at its default.
    takes_out = False
    in_place_argument: int | None = None  # The position, after `op`, of one that may be `out`.
    result: Callable[..., Result | list[Result]]  # From the arguments' shapes alone.
    compute: Callable[..., None]  # Takes the arguments and `out`, one tensor or a tuple.
    saved: Sequence[str | int] = ()  # The names of arguments, and the numbers of results.
    saved_shapes: Sequence[str] = ()  # Tensor arguments that `ctx` has only as a `Result`, by name.
    materializes_grads = True  # If not, a gradient or tangent of zeros arrives as None.
    backward: Callable[..., Any]
    jvp: Callable[..., Any]

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call  # The op as a whole, with autograd.
        self.has_gradient = hasattr(self, "backward")
        self.parameters = self.schema[1 : self.schema.rindex(") ->")]
        kinds, names = zip(*map(str.split, self.parameters.split(", ")), strict=True)
        self._constants = [(n, at) for at, n in enumerate(names) if "Tensor" not in kinds[at]]
        self._saved_shapes = [(name, names.index(name)) for name in self.saved_shapes]
        # Positions in the arguments followed by the results, which are in reverse.
        self._saved = [names.index(n) if isinstance(n, str) else -1 - n for n in self.saved]

    def setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        if not self.has_gradient:
            ctx.mark_non_differentiable(*results)
            return
        for name, position in self._constants:
            setattr(ctx, name, inputs[position])
        for name, position in self._saved_shapes:
            tensor = inputs[position]
            setattr(ctx, name, None if tensor is None else Result(tensor.shape, tensor.dtype))
        values = (*inputs, *results[::-1])
        ctx.save_for_backward(*(tensors := [values[position] for position in self._saved]))
        if internals.is_in_forward_mode():
            ctx.save_for_forward(*tensors)
        if not self.materializes_grads:
            ctx.set_materialize_grads(False)

    # These take `**_` only so that mypy lets an override name its arguments.
    def vmap(self, info: Any, in_dims: Sequence[Any], *arguments: Any, **_: Any) -> Any:
        """Loops over the samples. A primitive that can take them in one call overrides this."""
        pairs = list(zip(arguments, in_dims, strict=True))
        results = [
            self.call(*(x.select(dim, index) if isinstance(dim, int) else x for x, dim in pairs))
            for index in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    def forward(self, *arguments: Any, **_: Any) -> Any:
        """Override this and `fake` if a result's shape depends on the data."""
        device = device_of(_first_tensor(arguments))
        out = _each(self.result(*arguments), lambda result: allocate(arguments[0], *result, device))
        self.compute(*arguments, out=out)
        return out

    def fake(self, *arguments: Any, **_: Any) -> Any:
        like = _first_tensor(arguments)
        return _each(self.result(*arguments), lambda r: like.new_empty(r.shape, dtype=r.dtype))


def _first_tensor(arguments: Sequence[Any]) -> Tensor:
    return next(argument for argument in arguments if isinstance(argument, Tensor))


def _each(results: Result | list[Result], make: Callable[[Result], Tensor]) -> Any:
    return make(results) if isinstance(results, Result) else tuple(map(make, results))


class Operator:
    """Registers a primitive as `torch.ops.torch_tiled.<snake_case_name>`, and calls it."""

    def __init__(self, kind: type[Primitive]) -> None:
        self.primitive = primitive = kind(self)
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__.lstrip("_")).lower()
        self.registered = _register(name, primitive.schema, self.compute, primitive.fake)
        torch.library.register_vmap(self.registered, primitive.vmap, lib=_library)
        if primitive.has_gradient:
            backward, setup = primitive.backward, primitive.setup_context
            torch.library.register_autograd(
                self.registered, backward, setup_context=setup, lib=_library
            )
        else:
            _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        if primitive.takes_out:
            schema = f"(Tensor(a!) out, {primitive.parameters}) -> ()"
            self._registered_into = _register(f"{name}_into", schema, self._fill, lambda *_: None)

    def __call__(self, *arguments: Any, out: Tensor | None = None) -> Any:
        if out is not None:
            return self._write_into(out, *arguments)
        if torch.compiler.is_compiling():
            if internals.is_in_forward_mode():  # A registered op would get tangents of zero.
                return _uncompiled(*arguments, self)
            return self.registered(*arguments)
        if state.inside_op:
            return self.primitive.forward(*arguments)
        if tape.active.recorder:
            return self.compute(*arguments)
        if internals.is_in_transform():
            return _Transformed.apply(*arguments, self)
        if internals.is_observed():
            return self.registered(*arguments)
        # For plain tensors the dispatcher would do no more than this, in far more time.
        wants_gradient = False
        for each in arguments:
            if type(each) in tape.CONSTANT_TYPES:
                continue
            if type(each) in repeats.PLAIN_TENSORS and internals.has_own_values(each):
                wants_gradient |= each.requires_grad
            elif isinstance(each, Tensor):
                return self.registered(*arguments)
        if wants_gradient and self.primitive.has_gradient and torch.is_grad_enabled():
            return _Differentiated.apply(*arguments, self)
        return self.compute(*arguments)

    def compute(self, *arguments: Any) -> Any:
        """The kernel, below autograd."""
        if not repeats.is_casting():
            return repeats.run_or_replay(self._forward, arguments, {})
        with inside_op():
            return repeats.run_or_replay(self._forward, arguments, {})

    def _forward(self, *arguments: Any) -> Any:
        with inside_op():
            return self.primitive.forward(*arguments)

    def _write_into(self, out: Tensor, op: str, *arguments: Any) -> Tensor:
        result = self.primitive.result(op, *arguments)
        assert isinstance(result, Result)
        destination.prepare(op, out, result.shape, result.dtype, arguments)
        if not torch.compiler.is_compiling() and state.inside_op:
            self._fill(out, op, *arguments)
        else:
            self._registered_into(out, op, *arguments)
        return out

    def _fill(self, out: Tensor, op: str, *arguments: Any) -> None:
        inputs, position = list(arguments), self.primitive.in_place_argument
        if position is not None and (in_place := inputs[position]) is not None:
            inputs[position] = None if layout.is_same_view(in_place, out) else in_place
        aliasing.check_memory(op, out, inputs)
        with inside_op():
            self.primitive.compute(op, *arguments, out=out)
        torch.autograd.graph.increment_version(out)


def _register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    lazy.declared_operators.add(name)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    # Staging resolves a conjugate view tile by tile, where torch would copy all of it first.
    _library.impl(name, torch.library.fallthrough_kernel, "Conjugate")
    torch.library.register_fake(f"torch_tiled::{name}", fake, lib=_library)
    return getattr(torch.ops.torch_tiled, name).default


class _Differentiated(torch.autograd.Function):
    """Autograd for plain tensors. It takes a primitive's arguments, and then its `Operator`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs, operator = arguments[:-1], arguments[-1]
        output = operator.compute(*inputs)
        ctx.primitive = operator.primitive
        ctx.primitive.setup_context(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *ctx.primitive.backward(ctx, *grads), None


class _Transformed(_Differentiated):
    """The same for `torch.func` and forward mode, which a registered formula does not serve."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[-1].registered(*arguments[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.primitive = inputs[-1].primitive
        ctx.primitive.setup_context(ctx, inputs[:-1], output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if not hasattr(ctx.primitive, "jvp"):
            raise NotImplementedError("This derivative of a tiled op has no forward mode.")
        # Torch has turned it off, and an outer `jvp` would then get zeros from any plain op.
        with internals.forward_mode(True):
            return ctx.primitive.jvp(_WithoutTangents(ctx), *tangents[:-1])

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        return arguments[-1].primitive.vmap(info, in_dims[:-1], *arguments[:-1])


@internals.never_compiled
def _uncompiled(*arguments: Any) -> Any:
    return _Transformed.apply(*arguments)


class _WithoutTangents:
    """A context whose saved tensors lack the tangents that are being worked out."""

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self.saved_tensors = tuple(
            each if each is None else unpack_dual(each).primal for each in ctx.saved_tensors
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def samples_first(tensor: Tensor, dim: int | None, ndim: int) -> Tensor:
    """For vmap rules: the mapped dimension first, then the sample padded to `ndim` dimensions."""
    tensor = tensor[None] if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (ndim + 1 - tensor.dim()))]


def as_batch(info: Any, in_dims: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """For vmap rules: the arguments, with the samples as a first batch dimension of each tensor."""
    given = list(zip(arguments, in_dims, strict=True))
    ndim = max(each.dim() - (dim is not None) for each, dim in given if isinstance(each, Tensor))
    shape = [info.batch_size, *[-1] * ndim]
    return [
        samples_first(each, dim, ndim).expand(shape) if isinstance(each, Tensor) else each
        for each, dim in given
    ]


def or_zeros(tangent: Tensor | None, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The tangent, or zeros that take no memory in the place of None."""
    return like.new_zeros((), dtype=dtype).expand(like.shape) if tangent is None else tangent


def backward_name(op: str) -> str:
    return op.removesuffix("_backward") + "_backward"
