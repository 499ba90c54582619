"""What can be made of the blocks of a deferred result, and the gradient of each block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.deferring import pairing

State = tuple[Tensor, ...]


class Block(NamedTuple):
    values: Tensor
    starts: Sequence[int]  # Where it lies in the whole.
    operands: Sequence[Tensor]  # The reducer's own, for this block.


class Reducer:
    """Folds the blocks along `dims`. As it stands it folds none, and so builds the result.

    Operands and results are shaped like leaves: they broadcast against the whole, and have one more
    dimension. That of the results has the length `width`, and their `dims` have length 1.
    """

    width = 1
    saved: Sequence[int] = ()  # The results that `gradient` needs.
    constant: Sequence[int] = ()  # Those that have no gradient.
    # `gradient` looks for the results among the blocks, so it needs them from the very same blocks.
    is_found_again = False

    def __init__(self, dims: Sequence[int] = ()) -> None:
        self.dims = tuple(dims)

    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        return [dtype]

    def needs(self, starts: Sequence[int], lengths: Sequence[int]) -> bool:
        """Whether this block makes any difference."""
        return True

    def partial(self, block: Block) -> State:
        """The results of one block."""
        return (block.values.unsqueeze(-1),)

    def merge(self, earlier: State, later: State) -> State:
        return (earlier[0] + later[0],)

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        """Of the block's values, and then of an operand that wants one."""
        return (grads[0].squeeze(-1),)


class Sum(Reducer):
    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        is_whole = not (dtype.is_floating_point or dtype.is_complex)
        return [torch.int64 if is_whole else accumulation_dtype(dtype)]

    def partial(self, block: Block) -> State:
        [dtype] = self.dtypes(block.values.dtype)
        return (block.values.sum(self.dims, keepdim=True, dtype=dtype).unsqueeze(-1),)


class Product(Sum):
    """The sum of the products with its operand."""

    def __init__(self, dims: Sequence[int], width: int) -> None:
        self.dims, self.width = tuple(dims), width

    def partial(self, block: Block) -> State:
        dtype = accumulation_dtype(block.values.dtype)
        factors = block.values.unsqueeze(-1).to(dtype), block.operands[0].to(dtype)
        shape = [1 if dim in self.dims else n for dim, n in enumerate(block.values.shape)]
        return (pairing.product(*factors, self.dims).reshape(*shape, self.width),)

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        grad, operand = grads[0], block.operands[0]
        of_values = pairing.product(grad, operand.conj().to(grad.dtype))
        if not operand.requires_grad:
            return (of_values,)
        values = block.values.unsqueeze(-1).conj().to(grad.dtype)
        dims = [dim for dim, length in enumerate(operand.shape[:-1]) if length == 1]
        return of_values, pairing.product(values, grad, dims).reshape(operand.shape)


class Extreme(Reducer):
    """The largest or least value, and how many share it, as they then share its gradient."""

    constant, is_found_again = (1,), True

    def __init__(self, dims: Sequence[int], *, largest: bool, counts: bool) -> None:
        self.dims, self._largest, self._counts = tuple(dims), largest, counts

    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        return [dtype, torch.int64]

    def partial(self, block: Block) -> State:
        values = block.values.unsqueeze(-1)
        best = (torch.amax if self._largest else torch.amin)(values, self.dims, keepdim=True)
        if not self._counts:
            return best, torch.zeros_like(best, dtype=torch.int64)
        return best, (values == best).sum(self.dims, keepdim=True)

    def merge(self, earlier: State, later: State) -> State:
        best = (torch.maximum if self._largest else torch.minimum)(earlier[0], later[0])
        return best, earlier[1] * (earlier[0] == best) + later[1] * (later[0] == best)

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        best, count = saved
        return ((grads[0] / count).squeeze(-1) * (block.values == best.squeeze(-1)),)


class Best(Reducer):
    """The `k` largest or least values along one dimension, and where they are.

    Without `k` it is `max` or `min`, which take the first of equals, and a NaN before all.
    """

    saved = constant = (1,)

    def __init__(self, dim: int, k: int | None, *, largest: bool) -> None:
        self.dims, self.width, self._k, self._largest = (dim,), k or 1, k, largest

    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        return [dtype, torch.int64]

    def partial(self, block: Block) -> State:
        values, indices = self._choose(_last(block.values, self.dims[0]))
        return values, indices + block.starts[self.dims[0]]

    def merge(self, earlier: State, later: State) -> State:
        values, indices = (torch.cat(pair, -1) for pair in zip(earlier, later, strict=True))
        values, chosen = self._choose(values)
        return values, indices.gather(-1, chosen)

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        zeros = torch.zeros_like(block.values)
        return (_add_at(zeros, block, self.dims[0], saved[0], grads[0]),)

    def _choose(self, values: Tensor) -> State:
        if self._k is None:
            return (torch.max if self._largest else torch.min)(values, -1, keepdim=True)
        return values.topk(min(self._k, values.shape[-1]), largest=self._largest)


class Gather(Reducer):
    """The values along one dimension at the indices that are its operand."""

    def __init__(self, dim: int, width: int) -> None:
        self.dims, self.width = (dim,), width

    def partial(self, block: Block) -> State:
        return (_pick(block, self.dims[0]),)

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        zeros = torch.zeros_like(block.values)
        return (_add_at(zeros, block, self.dims[0], block.operands[0], grads[0]),)


class Diagonal(Gather):
    """It reads whole blocks, so that its values equal those of other passes to the bit."""

    def __init__(self, rows: int, columns: int, offset: int) -> None:
        super().__init__(columns, 1)
        self._rows, self._offset = rows, offset

    def needs(self, starts: Sequence[int], lengths: Sequence[int]) -> bool:
        rows, columns = self._rows, self.dims[0]
        return -lengths[columns] < starts[columns] - starts[rows] - self._offset < lengths[rows]


class Exponentials(Reducer):
    """The peak, and the sum of `exp(x - peak)`: the two halves of softmax and logsumexp."""

    saved = constant = (0,)

    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        return [accumulation_dtype(dtype)] * 2

    def partial(self, block: Block) -> State:
        dtype = accumulation_dtype(block.values.dtype)
        # Finite from below, so that a block of -inf adds nothing instead of NaN.
        peak = block.values.amax(self.dims, keepdim=True).to(dtype).clamp(torch.finfo(dtype).min)
        total = _exp_(block.values - peak).sum(self.dims, keepdim=True)
        return peak.unsqueeze(-1), total.unsqueeze(-1)

    def merge(self, earlier: State, later: State) -> State:
        peak = torch.maximum(earlier[0], later[0])
        return peak, earlier[1] * (earlier[0] - peak).exp() + later[1] * (later[0] - peak).exp()

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        terms = _exp_(block.values - saved[0].squeeze(-1))
        scale = torch.mul if torch.is_grad_enabled() else Tensor.mul_
        return (scale(terms, grads[1].squeeze(-1)),)


class CrossEntropy(Exponentials):
    """Also the value of the class that is its operand, in the same pass."""

    def dtypes(self, dtype: torch.dtype) -> list[torch.dtype]:
        return [*super().dtypes(dtype), dtype]

    def partial(self, block: Block) -> State:
        return *super().partial(block), _pick(block, self.dims[0])

    def merge(self, earlier: State, later: State) -> State:
        return *super().merge(earlier, later), earlier[2] + later[2]

    def gradient(self, block: Block, grads: State, saved: State) -> State:
        [total] = super().gradient(block, grads, saved)
        return (_add_at(total, block, self.dims[0], block.operands[0], grads[2]),)


def _exp_(x: Tensor) -> Tensor:
    """On the CPU `exp` goes to MKL, which can be several times slower than torch's own `exp2`."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _last(values: Tensor, dim: int) -> Tensor:
    return values.unsqueeze(-1).transpose(dim, -1)


def _locate(block: Block, dim: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest places in the block, and which of the indices lie outside it."""
    wanted = indices - block.starts[dim]
    wanted = wanted.expand(*_last(block.values, dim).shape[:-1], -1)
    nearest = wanted.clamp(0, block.values.shape[dim] - 1)
    return nearest, nearest != wanted


def _pick(block: Block, dim: int) -> Tensor:
    places, is_outside = _locate(block, dim, block.operands[0])
    return _last(block.values, dim).gather(-1, places).masked_fill_(is_outside, 0)


def _add_at(total: Tensor, block: Block, dim: int, indices: Tensor, amounts: Tensor) -> Tensor:
    places, is_outside = _locate(block, dim, indices)
    _last(total, dim).scatter_add_(-1, places, amounts.masked_fill(is_outside, 0).to(total.dtype))
    return total
