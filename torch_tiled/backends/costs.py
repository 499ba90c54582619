"""Units for `Job.cost`, in multiply-adds of a matrix product. Each is for one element."""

from torch_tiled.tiling.job import PASS

SORT = 20 * PASS  # About a pass for each halving of a row of a million.
