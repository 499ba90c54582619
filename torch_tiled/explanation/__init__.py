"""`explain`: what a call would do, found by a dry run on meta tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tiled.explanation import names
from torch_tiled.explanation.dry_run import list_steps
from torch_tiled.explanation.stand_ins import on_meta
from torch_tiled.internals import pytree
from torch_tiled.tiling import inside_op
from torch_tiled.tiling.context import flagged
from torch_tiled.tiling.devices import default_device
from torch_tiled.tiling.executor import Planned


def explain(
    op: str | Callable[..., Any],
    *args: Any,
    device: str | torch.device | None = None,
    **kwargs: Any,
) -> Any:
    """What `op(*args, **kwargs)` would do. Nothing large is computed or allocated.

    Args:
        op: A function or module, or the name of an op.
        device: The device to plan for, which this machine need not have. By default it is the
            tensors' own; meta tensors stand for the GPU if there is one, or else the CPU.

    Returns:
        For one of this package's ops, or torch's op of that name, its `Plan`. For anything else
        an `Explanation`: a row for each oversize op that it would run.
    """
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    homes = (tensor.device for tensor in tensors if not tensor.is_meta)
    target = torch.device(device or next(homes, default_device()))
    ours = names.our_op(op)
    if ours is None:
        return list_steps(op if callable(op) else names.torchs_op(str(op)), args, kwargs, target)
    if device is not None or any(tensor.is_meta for tensor in tensors):
        args = tuple(map(on_meta, args))
        kwargs = {name: on_meta(value) for name, value in kwargs.items()}
    try:
        with flagged("dry_run_device", target), inside_op():
            ours(*args, **kwargs)
    except Planned as planned:  # Raised where the op's main job would start.
        return planned.plan
    raise ValueError(f"explain: {ours.__name__} has no tiles to plan for these arguments.")
