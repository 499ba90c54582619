"""The two jobs that most rules are made of: one that maps elements, and one that reduces them."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.shared.reducers import Reducer, State
from torch_tiled.tiling import Input, Tile, device_of
from torch_tiled.tiling.nest import Nest, loops, start_of


def wide(tensor: Tensor) -> torch.dtype:
    return accumulation_dtype(tensor.dtype)


def _tiles(tile: Tile, inputs: Sequence[Input | None]) -> Iterator[Tensor | None]:
    return (tile.read(each) if each else None for each in inputs)


def apply(
    compute: Callable[..., Tensor], inputs: Sequence[Tensor | None], out: Tensor, copies: int = 2
) -> Tensor:
    """out = compute(*inputs), element by element, with half types in float32. Returns `out`."""
    nest = Nest(device_of(out), loops(out.shape))
    sources = [None if each is None else nest.read(each, wide(each)) for each in inputs]
    target = nest.write(out)
    nest.allocates(target, copies, wide(out))
    nest.run(lambda tile: tile.write(target).copy_(compute(*_tiles(tile, sources))), passes=copies)
    return out


def fold(
    reducer: Reducer, inputs: Sequence[Tensor | None], dims: Sequence[int], outs: Sequence[Tensor]
) -> None:
    """Reduces inputs that broadcast. `outs` have length 1 in `dims`."""
    part, merge, finish, dtype, copies, _ = reducer
    given = [each for each in inputs if each is not None]
    nest = Nest(device_of(outs[0]), axes := loops(torch.broadcast_tensors(*given)[0].shape))
    sources = [None if each is None else nest.read(each, dtype or wide(each)) for each in inputs]
    targets = [nest.write(out) for out in outs]
    for target in targets:
        nest.allocates(target, 6, torch.int64)
    if copies:
        nest.allocates(max(filter(None, sources), key=lambda each: each.tensor.numel()), copies)

    def kernel(tile: Tile) -> None:
        state: State | None = None
        for step in tile.steps():
            found = part([start_of(step, axis) for axis in axes], *_tiles(step, sources))
            state = found if state is None else merge(state, found)
        assert state is not None
        for target, values in zip(targets, finish(*state), strict=True):
            tile.write(target).copy_(values)

    if outs[0].numel():
        walked = [axes[dim] for dim in dims]
        nest.run(kernel, walked=walked, passes=1 + copies, is_copied=copies > 0)
