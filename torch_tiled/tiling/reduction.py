"""The shape of every fused op: start, add each step, finish."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from torch_tiled.tiling.tile import Tile

State = TypeVar("State")


class Reduction(ABC, Generic[State]):
    """A kernel that folds the steps of a tile into a small state."""

    @abstractmethod
    def start(self, tile: Tile) -> State:
        """The state before any step."""

    @abstractmethod
    def add(self, state: State, step: Tile) -> State:
        """The state after one more step. It may reuse `state`."""

    @abstractmethod
    def finish(self, state: State, tile: Tile) -> None:
        """Writes the tile's results."""

    def __call__(self, tile: Tile) -> None:
        state = self.start(tile)
        for step in tile.steps():
            state = self.add(state, step)
        self.finish(state, tile)
