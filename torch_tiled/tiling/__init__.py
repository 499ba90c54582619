"""Limits, plan, execution: the one place where work is cut into tiles.

A backend describes its work as a `Job`: a nest of `Axis` loops, the tensors that run along them,
and a kernel for one `Tile`. `plan_job` fits the tile to the device's `Limits`, and `run` walks
the tiles, staging what the device cannot use in place. Kernels never slice, stage or retry.
"""

# ruff: noqa: F401
from torch_tiled.tiling.context import device_of, inside_op
from torch_tiled.tiling.executor import run, stream
from torch_tiled.tiling.job import (
    PASS,
    SORT,
    UNLIMITED,
    Accumulator,
    Axis,
    Bound,
    Input,
    Job,
    Output,
    Packing,
    Temporary,
    axes_of,
)
from torch_tiled.tiling.limits import Limits, limits_for
from torch_tiled.tiling.nest import Nest
from torch_tiled.tiling.planner import Plan, fits, plan_job
from torch_tiled.tiling.results import allocate
from torch_tiled.tiling.tile import Tile
