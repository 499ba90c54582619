"""The gradient of the distances that a search found, by its queries or by its points."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiled.backends.dtypes import accumulation_dtype
from torch_tiled.backends.portable import neighbour_metrics as metrics
from torch_tiled.backends.shared.neighbours import longest_list
from torch_tiled.tiling import PASS, Axis, Job, Nest, Tile, axes_of, device_of, limits_for, staging


class Matches(NamedTuple):
    """The pairs that a search found, which are all that its derivatives depend on."""

    queries: Tensor  # (*batch, queries, dims), of length 1 where it is broadcast.
    points: Tensor  # (*batch, points, dims), likewise.
    indices: Tensor  # (*batch, queries, k), or flat.
    offsets: Tensor | None  # Only `radius` has them: where each query's pairs start in flat lists.
    metric: str
    first_index: int = 0  # Of the first point. Pairs with the points of other shards are skipped.

    def slopes(self, of_queries: Tensor, of_points: Tensor) -> Tensor:
        """How fast each distance changes when the queries and the points move as given."""
        queries, points = self._rows(self.queries, self.points)
        of_queries, of_points = self._rows(of_queries, of_points)
        terms = metrics.derivative(queries, points, self.metric) * of_queries
        return (terms + metrics.derivative(points, queries, self.metric) * of_points).sum(-1)

    def _rows(self, queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        indices, dims = self.indices.to(points.device), points.shape[-1]
        if self.offsets is None:
            flat = indices.flatten(-2).unsqueeze(-1).expand(*indices.shape[:-2], -1, dims)
            points = points.expand(*flat.shape[:-2], -1, -1).gather(-2, flat)
            queries, points = queries.unsqueeze(-2), points.view(*indices.shape, dims)
        else:
            pairs = torch.arange(len(indices), device=queries.device)
            queries = queries[torch.searchsorted(self.offsets[1:], pairs, right=True)]
            points = points[indices]
        dtype = accumulation_dtype(queries.dtype)
        return queries.to(dtype), points.to(queries.device, dtype)


class Gradient(Nest):
    route = "portable"
    copies_of_rows, passes = 8, 10  # Two gathers, the derivative's ops and a scatter.

    def __init__(self, found: Matches, grad: Tensor, of_queries: bool, out: Tensor) -> None:
        self.found, self._grad, self.of_queries = found, grad, of_queries
        offsets, dims = found.offsets, found.queries.shape[-1]
        most_pairs = found.indices.shape[-1] if offsets is None else longest_list(offsets)
        batch = axes_of("batch", found.indices.shape[:-2])
        self._rows = rows = Axis("queries", found.queries.shape[-2], efficient=256)
        self._slots = Axis("neighbours", most_pairs, efficient=16)
        self._columns = columns = Axis("points", found.points.shape[-2], efficient=4096)
        of_pairs, dtype = [*batch, rows, self._slots], accumulation_dtype(out.dtype)
        super().__init__(device_of(found.queries), [*of_pairs, columns], self.route, dtype)

        self.queries = self.read(found.queries, axes=[*batch, rows, None], contiguous=True)
        self.points = self.read(found.points, axes=[*batch, columns, None], contiguous=True)
        own = self.queries if of_queries else self.points
        self._total = self.fill(out, axes=own.axes, contiguous=True)
        self._lists = []
        if offsets is None:
            indices = self.read(found.indices, found.indices.dtype, of_pairs)
            self._lists = [indices, self.read(grad, axes=of_pairs)]
        self.temporary([*of_pairs, dims], copies=self.copies_of_rows)
        self.temporary(of_pairs, torch.int64, copies=12 + len(batch))

    def gradient_job(self) -> Job:
        summed = [axis for axis in self.axes if axis not in self._total.cuts]
        cost, untimed = self.passes * PASS * self.found.queries.shape[-1], [self._columns]
        return self.job(self._kernel, reduced=summed, untimed=untimed, cost=cost, native=False)

    def _kernel(self, tile: Tile) -> None:
        total = tile.write(self._total).zero_()
        for step in tile.steps():
            owners, indices, grad = (self._in_table if self._lists else self._in_flat_lists)(step)
            first = self.found.first_index + step.start(self._columns)
            self.add_pairs(step, total, owners, indices - first, grad)

    def add_pairs(self, step: Tile, total: Tensor, *pairs: Tensor) -> None:
        owners, indices, grad = pairs
        is_here = (indices >= 0) & (indices < step.length(self._columns))
        chosen = is_here.reshape(-1).nonzero().view(-1)
        if len(chosen) == 0:
            return

        def pick(values: Tensor) -> Tensor:
            return values.expand(is_here.shape).reshape(-1)[chosen]

        sides = []
        for operand, within in ((self.queries, owners), (self.points, indices)):
            matrices = step.read(operand)
            count, length = matrices.shape[:-2].numel(), matrices.shape[-2]
            starts = torch.arange(0, count * length, length, device=self.device)
            rows = pick(starts.view(*matrices.shape[:-2], 1, 1) + within)
            sides.append((rows, matrices.flatten(0, -2).index_select(0, rows)))
        (rows, own), (_, other) = sides if self.of_queries else sides[::-1]
        terms = metrics.derivative(own, other, self.found.metric)
        total.flatten(0, -2).index_add_(0, rows, terms.mul_(pick(grad).unsqueeze(-1)))

    def _in_table(self, step: Tile) -> tuple[Tensor, ...]:
        owners = torch.arange(step.length(self._rows), device=self.device)
        return owners.unsqueeze(-1), *(step.read(each) for each in self._lists)

    def _in_flat_lists(self, step: Tile) -> tuple[Tensor, ...]:
        """The step takes as many of its queries' pairs as it would of a table, in one run."""
        assert self.found.offsets is not None
        count, slots = step.length(self._rows), step.span(self._slots)
        offsets = self.found.offsets[step.start(self._rows) :][: count + 1]
        first, last = int(offsets[0]), int(offsets[-1])
        start, stop = (min(first + count * slot, last) for slot in (slots.start, slots.stop))
        places = torch.arange(start, stop, device="cpu")
        owners = torch.searchsorted(offsets[1:], places, right=True).to(self.device)
        indices, grad = (
            staging.copy_to(self.device, each[start:stop], limits_for(self.device))
            for each in (self.found.indices, self._grad)
        )
        return owners[None], indices[None], grad.to(self._dtype)[None]


def gradient(found: Matches, grad: Tensor, of_queries: bool, out: Tensor) -> Job:
    """Fills `out`, which is like the queries or the points. Any offsets must be on the host."""
    return Gradient(found, grad, of_queries, out).gradient_job()
