"""Results too large to hold, kept as recipes and computed a block at a time.

context.py    `deferred()`, in which a large product or cdist gives a `Deferred`
tensor.py     `Deferred`, which hands each torch function to a rule, or else materializes
storage.py    what a result shares with its views: writes, and the values once they are built
rules/        what each torch function makes of a `Recipe`: another one, or a plain tensor
unfolding.py  a function with no rule runs as the ops that torch writes it with
passes.py     the walk over the blocks, forward and backward, for one of reducers.py. See heap.py
recipe.py     the formula for any block. views.py rearranges it
"""

from torch_tiled.deferring.context import deferred
from torch_tiled.deferring.tensor import Deferred

__all__ = ["Deferred", "deferred"]
