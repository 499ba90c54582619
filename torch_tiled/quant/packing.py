"""Keeps what autograd saves of fake-quantized tensors small."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.shared.fake_quant import Grid
from torch_tiled.common import tape
from torch_tiled.ops import fake_quant
from torch_tiled.tiling import inside_op

Rebuild = Callable[[], Tensor]

_OP = "packed_activations"
_BYTE_LEVELS = 256


@contextlib.contextmanager
def packed_activations() -> Iterator[None]:
    """In this context, autograd keeps no float copy of a fake-quantized tensor.

    Backward recomputes it if its input is kept anyway, and else decodes it from one-byte codes.
    Gradients have the same bits as without the context. Only the forward pass needs to be inside.
    """
    with torch.autograd.graph.saved_tensors_hooks(Packer(), lambda rebuild: rebuild()):
        yield


@tape.step
def active_packer() -> "Packer | None":
    """None also under other hooks, such as those of a checkpoint, which runs again without ours."""
    packer = internals.innermost_pack_hook()
    return packer if isinstance(packer, Packer) and torch.is_grad_enabled() else None


class _Kept:
    """A tensor without its graph. Hooks turn off autograd's check for changes, so this has one."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), internals.version_of(tensor)

    def __call__(self) -> Tensor:
        if (version := internals.version_of(self._tensor)) != self._version:
            raise RuntimeError(
                f"{_OP}: one of the variables needed for gradient computation has been modified "
                f"by an inplace operation: a {self._tensor.dtype} tensor is at version "
                f"{version}; expected version {self._version} instead. Change a "
                "clone of it, or change it after backward."
            )
        return self._tensor


class _Recipe(NamedTuple):
    rebuild: Rebuild
    version: int
    dtype: torch.dtype

    def gives(self, view: Tensor) -> bool:
        return self[1:] == (internals.version_of(view), view.dtype) and not view.is_neg()


def _has_plain_storage(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_nested and internals.has_storage(tensor)


class Packer:
    """The pack hook. It goes by storages, so that it knows the views that `linear` saves."""

    def __init__(self) -> None:
        self._kept = weakref.WeakSet[torch.UntypedStorage]()
        self._recipes = weakref.WeakKeyDictionary[torch.UntypedStorage, _Recipe]()

    def __call__(self, tensor: Tensor) -> Rebuild:
        if not _has_plain_storage(tensor):
            return _Kept(tensor)
        recipe = self._recipes.get(tensor.untyped_storage())
        if recipe is None or not recipe.gives(tensor):
            self._kept.add(tensor.untyped_storage())
            return _Kept(tensor)
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: recipe.rebuild().as_strided(*view)

    def quantize(self, op: str, x: Tensor, grid: Grid, factor: float, learns: bool) -> Tensor:
        """Fake-quantizes, and notes the cheapest way to get the result again."""
        if not learns:
            # An observer may move a fixed grid before backward, which torch's own ops allow.
            grid = grid._replace(scale=grid.scale.clone(), zero_point=grid.zero_point.clone())
        storage = x.untyped_storage()
        is_kept = storage in self._kept or storage in self._recipes
        if learns or is_kept or isinstance(x, torch.nn.Parameter):
            values = fake_quant.quantize(op, x, *grid, factor)
            rebuild = _recomputed(self(x), grid)
        elif grid.quant_max - grid.quant_min >= _BYTE_LEVELS:
            return fake_quant.quantize_with_mask(op, x, *grid, False)[0]
        else:
            values, mask, codes = fake_quant.quantize_with_mask(op, x, *grid, True)
            rebuild = functools.partial(fake_quant.decode, _OP, codes, mask, grid, x.dtype)
        version = internals.version_of(values)
        self._recipes[values.untyped_storage()] = _Recipe(rebuild, version, values.dtype)
        return values

    def takes(self, x: Tensor) -> bool:
        return _has_plain_storage(x) and not x.is_inference()


def _recomputed(source: Rebuild, grid: Grid) -> Rebuild:
    scale, zero_point, levels_and_axis = _Kept(grid.scale), _Kept(grid.zero_point), grid[2:]

    def rebuild() -> Tensor:
        grid = Grid(scale(), zero_point(), *levels_and_axis)
        with inside_op():
            return fake_quant.run_forward(_OP, source(), grid).values

    return rebuild
