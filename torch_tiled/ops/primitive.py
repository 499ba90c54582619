"""Makes a tiled computation a citizen of torch: autograd, torch.func, torch.compile and `out=`."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library import autograd
from torch.autograd import forward_ad

from torch_tiled import lazy
from torch_tiled.ops import destination
from torch_tiled.tiling import allocate, device_of, inside_op, layout
from torch_tiled.tiling.context import state

_library = torch.library.Library("torch_tiled", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_CONSTANT_TYPES = frozenset([str, int, bool, float, type(None), torch.dtype])


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class Primitive:
    """Describes an op whose arguments are already checked. `define` makes it callable.

    The first argument is always `op`, the name that messages and `stats()` use. Results live on
    the device of the first tensor. `setup_context`, `backward` and `jvp` are optional, and mean
    what they do in a `torch.autograd.Function`.
    """

    schema: str  # Such as "(str op, Tensor x) -> Tensor", with no default values.
    takes_out = False
    in_place_argument: int | None = None  # The position, after `op`, of one that may be `out`.
    result: Callable[..., Result | list[Result]]  # From the arguments' shapes alone.
    compute: Callable[..., None]  # Takes the arguments and `out`, one tensor or a tuple.
    setup_context: Callable[..., None]
    backward: Callable[..., Any]
    jvp: Callable[..., Any]
    # Takes (info, in_dims, *arguments). Without it, vmap loops over the samples.
    vmap: Callable[..., Any]
    # Offered calls on plain CPU tensors that nothing in torch records. It returns the result, or
    # None to decline. For ops whose small calls cost less than dispatching and planning them.
    shortcut: Callable[..., Any] | None = None

    @classmethod
    def forward(cls, op: str, *arguments: Any) -> Any:
        """Override this and `fake` if a result's shape depends on the data."""
        device = device_of(_first_tensor(arguments))
        out = _each(cls.result(op, *arguments), lambda result: allocate(op, *result, device))
        cls.compute(op, *arguments, out=out)
        return out

    @classmethod
    def fake(cls, op: str, *arguments: Any) -> Any:
        like = _first_tensor(arguments)
        return _each(cls.result(op, *arguments), lambda r: like.new_empty(r.shape, dtype=r.dtype))


def _first_tensor(arguments: Sequence[Any]) -> Tensor:
    return next(argument for argument in arguments if isinstance(argument, Tensor))


def _each(results: Result | list[Result], make: Callable[[Result], Tensor]) -> Any:
    return make(results) if isinstance(results, Result) else tuple(map(make, results))


def define(primitive: type[Primitive]) -> Callable[..., Any]:
    """Registers `torch.ops.torch_tiled.<snake_case_name>` and returns the function to call."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", primitive.__name__.lstrip("_")).lower()

    def forward(*arguments: Any) -> Any:
        with inside_op():
            return primitive.forward(*arguments)

    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
        if hasattr(primitive, "vmap"):
            return primitive.vmap(info, in_dims, *arguments)
        return loop_over_samples(call, info.batch_size, in_dims, arguments)

    operator = _register(name, primitive.schema, forward, primitive.fake)
    torch.library.register_vmap(operator, vmap, lib=_library)
    if hasattr(primitive, "backward"):
        _library.impl(name, _autograd_kernel(primitive, operator), "Autograd", with_keyset=True)
    else:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    transformable = _as_function(primitive, operator, vmap)
    write_into = _define_out(primitive, name) if primitive.takes_out else None

    def call(*arguments: Any, out: Tensor | None = None) -> Any:
        if out is not None:
            assert write_into is not None
            return write_into(out, *arguments)
        if torch.compiler.is_compiling():
            return operator(*arguments)
        if state.inside_op:
            return primitive.forward(*arguments)
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return transformable.apply(*arguments)
        if primitive.shortcut is not None and _is_unobserved(arguments):
            result = primitive.shortcut(*arguments)
            if result is not None:
                return result
        return operator(*arguments)

    return call


def _is_unobserved(arguments: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing for these arguments but call the CPU kernel."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._get_tracing_state()
        or torch.autograd._profiler_enabled()
    ):
        return False
    records = torch.is_grad_enabled()
    for each in arguments:
        if type(each) in _PLAIN_TYPES:
            if not each.is_cpu or (records and each.requires_grad) or each.is_neg():
                return False
        elif type(each) not in _CONSTANT_TYPES:
            return False
    return True


def _register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    lazy.declared_operators.add(name)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    # Staging resolves a conjugate view tile by tile, where torch would copy all of it first.
    _library.impl(name, torch.library.fallthrough_kernel, "Conjugate")
    torch.library.register_fake(f"torch_tiled::{name}", fake, lib=_library)
    return getattr(torch.ops.torch_tiled, name).default


def _autograd_kernel(primitive: type[Primitive], operator: Any) -> Callable[..., Any]:
    """As `torch.library.register_autograd`, but built at first use: each takes a millisecond."""

    @functools.cache
    def build() -> Callable[..., Any]:
        formula = autograd.Info(primitive.backward, primitive.setup_context)
        return autograd.make_autograd_impl(operator, formula)

    return lambda *arguments: build()(*arguments)


def _as_function(primitive: type[Primitive], operator: Any, vmap: Callable[..., Any]) -> Any:
    """An operator's own autograd formula serves neither `torch.func.grad` nor forward mode."""

    def no_gradient(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*(output if isinstance(output, tuple) else (output,)))

    methods: dict[str, Any] = {"forward": lambda *arguments: operator(*arguments), "vmap": vmap}
    methods["setup_context"] = getattr(primitive, "setup_context", no_gradient)
    methods |= {n: getattr(primitive, n) for n in ("backward", "jvp") if hasattr(primitive, n)}
    namespace = {name: staticmethod(method) for name, method in methods.items()}
    return type(primitive.__name__, (torch.autograd.Function,), namespace)


def _define_out(primitive: type[Primitive], name: str) -> Callable[..., Tensor]:
    def fill(out: Tensor, op: str, *arguments: Any) -> None:
        inputs = list(arguments)
        position = primitive.in_place_argument
        in_place = None if position is None else inputs[position]
        if position is not None and in_place is not None:
            inputs[position] = None if layout.is_same_view(in_place, out) else in_place
        destination.check_memory(op, out, inputs)
        with inside_op():
            primitive.compute(op, *arguments, out=out)
        torch.autograd.graph.increment_version(out)

    parameters = primitive.schema[1 : primitive.schema.rindex(") ->")]
    schema = f"(Tensor(a!) out, {parameters}) -> ()"
    operator = _register(f"{name}_into", schema, fill, lambda *arguments: None)
    describe = primitive.result

    def write_into(out: Tensor, op: str, *arguments: Any) -> Tensor:
        result = describe(op, *arguments)
        assert isinstance(result, Result)
        destination.prepare(op, out, result.shape, result.dtype, arguments)
        if not torch.compiler.is_compiling() and state.inside_op:
            fill(out, op, *arguments)
        else:
            operator(out, op, *arguments)
        return out

    return write_into


def loop_over_samples(
    call: Callable[..., Any], count: int, in_dims: Sequence[Any], arguments: Sequence[Any]
) -> tuple[Any, Any]:
    def sample(index: int) -> list[Any]:
        pairs = zip(arguments, in_dims, strict=True)
        return [each.select(dim, index) if isinstance(dim, int) else each for each, dim in pairs]

    results = [call(*sample(index)) for index in range(count)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def samples_first(tensor: Tensor, dim: int | None, rank: int) -> Tensor:
    """For vmap rules: the mapped dimension first, then the sample padded to `rank` dimensions."""
    tensor = tensor[None] if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]
