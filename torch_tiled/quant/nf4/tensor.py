"""NF4Tensor: a weight of 4-bit codes that stands for a float tensor."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.shared.nf4_layout import Packed, divide_up
from torch_tiled.ops import checks
from torch_tiled.ops import nf4 as ops
from torch_tiled.ops.nf4_linear import linear
from torch_tiled.quant import _load_nf4
from torch_tiled.quant.nf4 import exchange, formats, sharding
from torch_tiled.quant.nf4.sharding import Shard
from torch_tiled.quant.nf4.stand_in import StandIn, refusal, run_on_values
from torch_tiled.quant.nf4.updates import Contents
from torch_tiled.tiling import device_of

# It takes an op's arguments. If it returns NotImplemented, the op acts on the values.
Handler = Callable[..., Any]

_HANDLERS: dict[str, Handler] = {}
_LINEAR = "nf4_linear"
_CANNOT_TRAIN = (
    "an NF4 weight has requires_grad=True, but it cannot be trained. To train its layer, as peft's "
    "modules_to_save does, name it in skip. Otherwise call weight.requires_grad_(False)."
)


def handles(*overloads: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(map(str, overloads), handler))
        return handler

    return register


class NF4Tensor(StandIn):
    """A tensor held as NF4 codes and scales, in bitsandbytes' layout. Make one with `to_nf4`.

    Its `shape` and `dtype` are those of the values that it stands for. It stays packed when it is
    moved, cloned, saved, sharded or used as the weight of a linear layer. Any other op that reads
    it gives a dense result, and one that updates it makes it a plain tensor.
    """

    __module__ = "torch_tiled.quant.nf4"  # Its name in what users have pickled.

    codes: Tensor
    scales: Tensor
    group_scales: Tensor | None
    offset: Tensor | None
    block_size: int
    _first: int  # In a view, as in Packed.
    _shares_scales: bool  # A view whose scales also serve elements outside it.
    _shard: Shard | None
    _data_of: "NF4Tensor | None" = None  # The tensor whose `data` this one is.

    @staticmethod
    def __new__(cls: type, packed: Packed, shape: Any = None, dtype: Any = None, *_: Any) -> Any:
        if not isinstance(packed, Packed):
            raise TypeError("NF4Tensor takes packed data. To quantize a tensor, call to_nf4(it).")
        return internals.make_wrapper(cls, shape, dtype=dtype, device=packed.codes.device)

    def __init__(
        self,
        packed: Packed,
        shape: Sequence[int],
        dtype: torch.dtype,
        shares_scales: bool = False,
        shard: Shard | None = None,
    ) -> None:
        self.codes, self.scales, self.group_scales, self.offset = packed[:4]
        self.block_size, self._first = packed.block_size, packed.first
        self._shares_scales, self._shard = shares_scales, shard
        self._contents = Contents(math.prod(shape))

    @property
    def double_quant(self) -> bool:
        """Whether the scales are quantized too."""
        return self.group_scales is not None if self._shard is None else self._shard.double_quant

    @property
    def packed_bytes(self) -> int:
        """The memory that the codes and scales take."""
        return sum(tensor.nbytes for tensor in packed_of(self).tensors())

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a dense tensor, by default in this one's dtype."""
        return dequantize(self, dtype)

    @staticmethod
    def from_bitsandbytes(data: Tensor, quant_state: Any = None) -> "NF4Tensor":
        """Shares the memory of a `Params4bit`, or of packed data and its `QuantState`.

        The state may also be the dictionary that a bitsandbytes checkpoint holds.
        """
        return NF4Tensor(*exchange.from_bitsandbytes("from_bitsandbytes", data, quant_state))

    def to_bitsandbytes(self) -> tuple[Tensor, Any]:
        """`(data, QuantState)` over the same memory, as bitsandbytes' `quantize_4bit` returns."""
        return exchange.to_bitsandbytes(standalone(self), self.shape, self.dtype)

    @staticmethod
    def from_torchao(tensor: Tensor) -> "NF4Tensor":
        """Shares the codes of torchao's `NF4Tensor`, and holds its scales as float32."""
        return NF4Tensor(*exchange.from_torchao(tensor))

    def _packed(self) -> Packed:
        return packed_of(self)

    def _dense(self) -> Tensor:
        return dequantize(self)

    def _check_can_be_dense(self) -> None:
        if self._shard is not None or self._contents.is_gathered:
            raise refusal("an update of a sharded weight, which would have to become dense")
        if self.numel() != self._contents.count:
            raise refusal("an update of only some rows, which would have to become dense")
        if type(self.codes) is not Tensor:
            raise refusal("an update in a traced graph, where it cannot become dense")
        owner = self if self._data_of is None else self._data_of
        if owner.is_leaf and owner.grad is not None:  # An optimizer would unpack the whole model.
            raise RuntimeError(f"NF4Tensor: {_CANNOT_TRAIN}")

    # These of torch's methods reach for the storage, which is empty, and never get dispatched.

    @property
    def data(self) -> Tensor:
        alias = super().data
        if isinstance(alias, NF4Tensor) and not torch.compiler.is_compiling():
            alias._data_of = self
        return alias

    @data.setter
    def data(self, other: Tensor) -> None:
        checks.dense_tensors("data", values=other)
        if is_packed(other):
            with internals.without_subclass_functions():
                Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
            for name in {*NF4Tensor.__annotations__, "_contents", "_start"} - {"_data_of"}:
                setattr(self, name, getattr(other, name))
        else:
            self._check_can_be_dense()
            other = other.detach()
            self._become(other._dense() if isinstance(other, StandIn) else other)

    def share_memory_(self) -> "NF4Tensor":
        packed_of(self).map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def storage(self) -> NoReturn:
        # Not NotImplementedError, which safetensors takes to mean an empty tensor.
        raise TypeError(
            "NF4Tensor has no storage of its values. For safetensors, save "
            "quant.packed_state_dict(model). For save_pretrained, pass the whole model to "
            "linears_to_nf4. For a dense tensor, call dequantize()."
        )

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"NF4Tensor(shape={list(self.shape)}, dtype={self.dtype}, device={self.device}, "
            f"block_size={self.block_size}, double_quant={self.double_quant})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_packed(self):
            return self.detach().__reduce_ex__(protocol)
        stored = formats.describe(standalone(self), self.shape, self.dtype)
        stored["is_parameter"] = isinstance(self, torch.nn.Parameter)
        stored["requires_grad"] = self.requires_grad
        return _load_nf4, (stored,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if self._contents.dense is not None:  # Then `packed_of` fails a compiled graph's guard.
            self._become(self._current())
        names = Packed._fields[: 4 if packed_of(self).is_nested else 2]
        context = self.block_size, self._first, self.dtype, self._shares_scales, self._shard
        return list(names), context

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "NF4Tensor":
        block_size, first, *others = context
        nested = inner.get("group_scales"), inner.get("offset")
        packed = Packed(inner["codes"], inner["scales"], *nested, block_size, first)
        return NF4Tensor(packed, shape, *others)

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's cache tells weights apart by."""
        return repr((self.shape, self.device, self.requires_grad, self.__tensor_flatten__()))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and _has_packed_weight(*args, **(kwargs or {})):
            return nf4_linear(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        handler = _HANDLERS.get(str(func))
        result = handler(*args, **kwargs) if handler else NotImplemented
        return run_on_values(func, args, kwargs) if result is NotImplemented else result

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[list[Tensor], Any]:
        ranks = mesh.size()
        shape = self._shard.whole_shape if self._shard else (len(self) * ranks, *self.shape[1:])
        count = divide_up(shape[0], ranks) * math.prod(shape[1:])  # Every rank sends as many.
        return sharding.extended(packed_of(self), count).tensors(), (shape, ranks)

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], context: Any, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        shape, ranks = context
        scales = sharding.joined_scales(gathered, ranks)
        if out is None:
            whole = Packed(gathered[0], scales, None, None, self.block_size)
            weight = NF4Tensor(whole.window(0, math.prod(shape)), shape, dtype)
            weight._contents.is_gathered = True
            return weight, [scales]
        if self.group_scales is not None:
            # Through `data`, or backward would take the refill for a change to what it saved.
            out.scales.data.copy_(scales[: len(out.scales)])
        return None


def is_packed(tensor: object) -> TypeGuard[NF4Tensor]:
    """False also for an NF4Tensor that became dense through a view, and has not been used since."""
    if not isinstance(tensor, NF4Tensor):
        return False
    return torch.compiler.is_dynamo_compiling() or tensor._contents.dense is None


def packed_of(weight: NF4Tensor) -> Packed:
    if not is_packed(weight):
        raise TypeError("NF4Tensor: an update has made this weight dense. Call to_nf4 on it.")
    tensors = weight.codes, weight.scales, weight.group_scales, weight.offset
    return Packed(*tensors, weight.block_size, weight._first)


def standalone(weight: NF4Tensor) -> Packed:
    """The same values from element 0. A view that starts inside a group gets float32 scales."""
    packed = packed_of(weight)
    if packed.first == 0:
        return packed
    scales = torch.empty_like(packed.scales, dtype=torch.float32)
    ops.decode_scales_into("clone", packed, scales)
    return Packed(packed.codes, scales, None, None, packed.block_size)


def load(stored: dict[str, Any]) -> Tensor:
    weight = NF4Tensor(*formats.parse("torch.load", stored))
    requires_grad = bool(stored.get("requires_grad"))
    if stored.get("is_parameter"):
        return torch.nn.Parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)


def to_nf4(
    weight: Tensor,
    *,
    block_size: int = 64,
    double_quant: bool = False,
    device: torch.device | str | None = None,
) -> NF4Tensor:
    """Quantizes a float32, float16 or bfloat16 tensor of any shape. Its values must be finite.

    Args:
        block_size: How many consecutive values share a scale: a power of two from 32 to 4096.
        double_quant: Whether to store the scales in 8 bits too.
        device: Where to quantize and keep the result. The weight goes there a tile at a time.
    """
    checks.dense_tensors("to_nf4", weight=weight)
    formats.check_dtype("to_nf4", weight.dtype)
    formats.check_block_size("to_nf4", block_size)
    target = device_of(weight) if device is None else torch.device(device)
    double_quant = bool(double_quant)
    if isinstance(weight, StandIn) or target.type == "meta":
        packed = ops.zeros(weight.numel(), block_size, double_quant, target)
        return NF4Tensor(packed, weight.shape, weight.dtype).copy_(weight.detach())  # type: ignore[return-value]
    if weight.is_meta and device is not None:
        raise no_values("to_nf4")
    packed = ops.quantize("to_nf4", weight, weight.dtype, block_size, double_quant, target)
    return NF4Tensor(packed, weight.shape, weight.dtype)


def no_values(op: str) -> NotImplementedError:
    return NotImplementedError(f"{op}: Cannot copy out of meta tensor; no data! Load it first.")


def dequantize(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The values of an NF4Tensor as a dense tensor, by default in its own dtype."""
    if not isinstance(weight, NF4Tensor):
        raise TypeError(f"dequantize: expected an NF4Tensor, but got {type(weight).__name__}.")
    with internals.without_subclass_functions():
        shape, dtype = weight.shape, dtype or weight.dtype
    formats.check_dtype("dequantize", dtype)
    if not is_packed(weight):
        return weight._current().to(dtype, copy=True)
    return ops.dequantize("dequantize", *packed_of(weight), shape, dtype)


def _has_packed_weight(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    with internals.without_subclass_functions():
        return is_packed(weight) and weight.dim() == 2


def nf4_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` with an NF4Tensor as the weight, which gets no gradient."""
    if not isinstance(weight, NF4Tensor):
        raise TypeError(f"{_LINEAR}: weight must be an NF4Tensor, but got {type(weight).__name__}.")
    input = input._dense() if isinstance(input, StandIn) else input
    bias = bias._dense() if isinstance(bias, StandIn) else bias
    with internals.without_subclass_functions():
        shape, dtype, expects_gradient = weight.shape, weight.dtype, weight.requires_grad
    result = linear(_LINEAR, input, bias, shape, dtype, *packed_of(weight))
    if expects_gradient and torch.is_grad_enabled():
        return result + _Untrainable.apply(weight)
    return result


class _Untrainable(torch.autograd.Function):
    """A zero. Only a backward pass that wants the weight's gradient raises, so inference works."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: NF4Tensor) -> Tensor:
        return torch.zeros((), dtype=weight.dtype, device=weight.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError(f"{_LINEAR}: {_CANNOT_TRAIN}")
