"""Walks the blocks of a recipe: forward for a reducer's results, and again for their gradient."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.deferring import heap
from torch_tiled.deferring.recipe import Recipe, Step, evaluator
from torch_tiled.deferring.reducers import Block, Reducer, State
from torch_tiled.deferring.reporting import note_materialized
from torch_tiled.tiling import (
    Accumulator,
    Axis,
    Bound,
    Input,
    Job,
    Output,
    Temporary,
    Tile,
    allocate,
    limits_for,
    stream,
)

# On the CPU a block stays in the cache from step to step. A GPU needs more to be kept busy.
_CPU_BLOCK, _GPU_BLOCK = 2**20, 2**24
# The room for each element of a block. It covers most recipes, which then all get the same blocks.
_BYTES_EACH = 64
_SPARE_BLOCKS = 4  # For the reducer, and for the gradients on their way back through the steps.


def reduce(op: str, recipe: Recipe, reducer: Reducer, *operands: Tensor) -> State:
    return _apply(op, recipe, reducer, None, operands)


def fill(op: str, recipe: Recipe, out: Tensor, route: str) -> None:
    """Writes the whole result into `out`, and gives that its gradient."""
    with torch.no_grad():
        Pass(op, recipe, Reducer(), route=route).run((out.unsqueeze(-1),))
    attach(op, recipe, out)


def attach(op: str, recipe: Recipe, tensor: Tensor) -> None:
    """Makes autograd take `tensor` for the result of the recipe."""
    if recipe.requires_grad:
        _apply(op, recipe, Reducer(), tensor, ())


def _apply(
    op: str, recipe: Recipe, reducer: Reducer, whole: Tensor | None, operands: Sequence[Tensor]
) -> State:
    tensors = [leaf.tensor for leaf in recipe.leaves()]
    if not recipe.requires_grad:
        tensors = [tensor.detach() for tensor in tensors]
    # Without its tensors, so that autograd can free them, and a checkpoint can drop them.
    formula = recipe.with_tensors([None] * len(tensors))
    return _Reduce.apply(whole, (op, formula, reducer, len(tensors)), *tensors, *operands)


class _Reduce(torch.autograd.Function):
    """Given `whole`, it computes nothing, and only becomes the origin of that tensor."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor | None, call: Any, *tensors: Tensor) -> State:
        ctx.call, ctx.given, ctx.is_whole = call, len(tensors), whole is not None
        if whole is not None:
            ctx.save_for_backward(*tensors)
            ctx.set_materialize_grads(False)
            ctx.mark_dirty(whole)
            return (whole,)
        walk = _pass_of(call, tensors)
        results = walk.run(walk.allocate_results())
        ctx.save_for_backward(*tensors, *(results[each].clone() for each in walk.reducer.saved))
        ctx.mark_non_differentiable(*(results[each] for each in walk.reducer.constant))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return (None,) * (2 + ctx.given)
        grads = (grads[0].unsqueeze(-1),) if ctx.is_whole else grads
        tensors = ctx.saved_tensors
        walk = _pass_of(ctx.call, tensors[: ctx.given])
        return None, None, *walk.gradients(ctx.needs_input_grad[2:], grads, tensors[ctx.given :])


def _pass_of(call: Any, tensors: Sequence[Tensor]) -> "Pass":
    op, formula, reducer, leaves = call
    return Pass(op, formula.with_tensors(tensors[:leaves]), reducer, tensors[leaves:])


@contextmanager
def _plain_calls(device: torch.device) -> Iterator[None]:
    """Each step brings the autocast of its own call."""
    with internals.without_function_modes(), torch.autocast(device.type, enabled=False):
        yield


class Pass:
    def __init__(
        self,
        op: str,
        recipe: Recipe,
        reducer: Reducer,
        operands: Sequence[Tensor] = (),
        route: str = "deferred",
    ) -> None:
        self._op, self._recipe, self.reducer, self._route = op, recipe, reducer, route
        self._leaves = recipe.leaves()
        self._tensors = [*(leaf.tensor for leaf in self._leaves), *operands]
        self._evaluate = evaluator(recipe)
        self._axes, self._most = _block_axes(recipe)

    def allocate_results(self) -> State:
        recipe, reducer = self._recipe, self.reducer
        shape = [1 if dim in reducer.dims else n for dim, n in enumerate(recipe.shape)]
        return tuple(
            allocate(self._op, [*shape, reducer.width], dtype, recipe.device)
            for dtype in reducer.dtypes(recipe.dtype)
        )

    def run(self, results: State) -> State:
        inputs = [self._operand(Input, each.detach()) for each in self._tensors]
        outputs = [self._operand(Output, each) for each in results]

        def kernel(tile: Tile) -> None:
            state = self._fold(tile, lambda step: [step.read(each) for each in inputs])
            for output, values in zip(outputs, state, strict=True):
                tile.write(output).copy_(values)

        with _plain_calls(self._recipe.device):
            self._walk(self._op, [*inputs, *outputs], kernel)
        return results

    def gradients(self, wanted: Sequence[bool], grads: State, saved: State) -> list[Tensor | None]:
        """Of the leaves, and then of the reducer's operands."""
        with _plain_calls(self._recipe.device):
            if torch.is_grad_enabled():
                return self._differentiable_gradients(wanted, grads, saved)
            return self._gradients_by_blocks(wanted, grads, saved)

    def _gradients_by_blocks(
        self, wanted: Sequence[bool], grads: State, saved: State
    ) -> list[Tensor | None]:
        op, device = f"{self._op}_backward", self._recipe.device
        inputs, of_grads, of_saved = (
            [self._operand(Input, each.detach()) for each in group]
            for group in (self._tensors, grads, saved)
        )
        totals = {
            i: self._operand(
                Accumulator, allocate(op, x.shape, accumulation_dtype(x.dtype), device)
            )
            for i, x in enumerate(self._tensors)
            if wanted[i]
        }
        reached = set()

        def parts_of(step: Tile) -> list[Tensor]:
            return [step.read(x).detach().requires_grad_(i in totals) for i, x in enumerate(inputs)]

        def kernel(tile: Tile) -> None:
            again = self._fold(tile, parts_of) if self.reducer.is_found_again else None
            for step in self._steps(tile):
                results = again or tuple(map(step.read, of_saved))
                known = tuple(map(step.read, of_grads)), results
                found = self._pull_back(parts_of(step), wanted, self._place(step), *known)
                for i in totals:
                    if (grad := found[i]) is not None:
                        step.update(totals[i]).add_(grad)
                        reached.add(i)

        operands = [*inputs, *of_grads, *of_saved, *totals.values()]
        self._walk(op, operands, kernel, 1 + self.reducer.is_found_again)
        return [totals[i].tensor if i in reached else None for i in range(len(inputs))]

    def _differentiable_gradients(
        self, wanted: Sequence[bool], grads: State, saved: State
    ) -> list[Tensor | None]:
        """For `create_graph`. Its graph would hold every block, so the whole is taken as one."""
        recipe = self._recipe
        note_materialized(f"{self._op}_backward with create_graph", recipe)
        # Views, so that autograd stops at them even if one leaf was computed from another.
        parts = [tensor.view_as(tensor) for tensor in self._tensors]
        place = [0] * len(recipe.shape), recipe.shape
        if self.reducer.is_found_again:
            saved = self._partial(parts, place)
        return self._pull_back(parts, wanted, place, grads, saved)

    def _steps(self, tile: Tile) -> Iterator[Tile]:
        return (step for step in tile.steps() if self.reducer.needs(*self._place(step)))

    def _fold(self, tile: Tile, parts_of: Callable[[Tile], Sequence[Tensor]]) -> State:
        partials = (self._partial(parts_of(step), self._place(step)) for step in self._steps(tile))
        return functools.reduce(self.reducer.merge, partials)

    def _partial(self, parts: Sequence[Tensor], place: Any) -> State:
        block = self._block(parts, *place)
        with torch.no_grad():
            return self.reducer.partial(block)

    def _pull_back(
        self, parts: Sequence[Tensor], wanted: Sequence[bool], place: Any, *known: State
    ) -> list[Tensor | None]:
        block = self._block(parts, *place)
        known_grads = zip(
            (block.values, *block.operands), self.reducer.gradient(block, *known), strict=False
        )
        ends = [(x, grad.to(x.dtype).expand(x.shape)) for x, grad in known_grads if x.requires_grad]
        if not ends:
            return [None] * len(parts)
        outputs, grads = zip(*ends, strict=True)
        sources = [part for part, is_wanted in zip(parts, wanted, strict=True) if is_wanted]
        found = iter(internals.pull_back(outputs, grads, sources))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    def _place(self, tile: Tile) -> tuple[list[int], list[int]]:
        return list(map(tile.start, self._axes)), list(map(tile.length, self._axes))

    def _block(
        self, parts: Sequence[Tensor], starts: Sequence[int], lengths: Sequence[int]
    ) -> Block:
        if self._recipe.device.type == "cpu" and math.prod(lengths) > _CPU_BLOCK // 2:
            heap.join_freed_blocks()
        with torch.enable_grad():
            values = self._evaluate(dict(zip(self._leaves, parts, strict=False))).expand(lengths)
        return Block(values, starts, parts[len(self._leaves) :])

    def _operand(self, kind: Any, tensor: Tensor) -> Any:
        return kind(tensor, [*self._axes[len(self._axes) + 1 - tensor.dim() :], None])

    def _walk(
        self, op: str, operands: list[Any], kernel: Callable[[Tile], None], passes: int = 1
    ) -> None:
        steps = [node for node in self._recipe.nodes() if isinstance(node, Step)]
        dtypes = [self._recipe.dtype, *(each.dtype for each in self._tensors)]
        smooth = [each for each in dtypes if each.is_floating_point or each.is_complex]
        widest = max([torch.float32, *smooth], key=lambda dtype: dtype.itemsize)
        # Backward holds the value of every step. Forward plans for that too.
        temporaries = [Temporary(self._axes, widest, len(steps) + _SPARE_BLOCKS)]
        for each in operands:  # A copy in another order or dtype, and a gradient or a merge.
            shape = [axis or n for axis, n in zip(each.cuts, each.tensor.shape, strict=True)]
            temporaries.append(Temporary(shape, max(widest, each.tensor.dtype, key=_size), 2))
        job = Job(
            route=self._route,
            device=self._recipe.device,
            axes=sorted(self._axes, key=lambda axis: axis.efficient),
            reduced=[self._axes[dim] for dim in self.reducer.dims],
            passes=passes,
            operands=operands,
            temporaries=temporaries,
            bounds=[Bound("a block", self._axes, self._most)],
            kernel=kernel,
            cost=3 * (sum(step.cost for step in steps) + self.reducer.width),  # With backward.
            preferred_scratch_bytes=2**62,
        )
        if job.device.type == "cpu":
            heap.keep_freed_blocks(limits_for(job.device).budget)
        for _ in stream(op, job):
            pass


def _size(dtype: torch.dtype) -> int:
    return dtype.itemsize


def _block_axes(recipe: Recipe) -> tuple[list[Axis], int]:
    """Axes for blocks that are square in the two longest dimensions, and their most elements."""
    preferred = _CPU_BLOCK if recipe.device.type == "cpu" else _GPU_BLOCK
    most = max(min(preferred, recipe.budget // _BYTES_EACH), 1)
    shape = recipe.shape
    longest = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
    side = max(math.isqrt(most), most // max(shape[longest[0]], 1) if len(shape) > 1 else most)
    axes = [Axis(f"dim{dim}", length) for dim, length in enumerate(shape)]
    for dim in longest:
        axes[dim] = Axis(f"dim{dim}", shape[dim], efficient=side, most=side, granule=16)
    return axes, most
