"""A whole tiled op, the length of each row. Comments say where each part would live."""

import torch

import torch_tiled
from torch_tiled.backends.routes import Routes
from torch_tiled.ops import checks
from torch_tiled.ops.primitive import Operator, Primitive, Result
from torch_tiled.tiling import Axis, Nest, device_of


# backends/portable/lengths.py
def measure(x, out):
    rows, columns = Axis("rows", x.shape[0]), Axis("columns", x.shape[1])
    nest = Nest(device_of(x), [rows, columns])
    values, lengths = nest.read(x), nest.fill(out, axes=[rows])
    nest.allocates(values)  # The kernel's squares,
    nest.allocates(lengths)  # and their sums.

    def kernel(tile):
        total = tile.write(lengths).zero_()
        for step in tile.steps():
            total += step.read(values).square().sum(1)
        total.sqrt_()

    return nest.job(kernel, reduced=[columns])


# ops/lengths.py
class _RowLengths(Primitive):
    schema = "(str op, Tensor x) -> Tensor"

    def result(self, op, x):
        return Result(x.shape[:1], x.dtype)

    def compute(self, op, x, *, out):
        Routes(portable=measure).run(op, device_of(x), x, out)


_row_lengths = Operator(_RowLengths)


def row_lengths(x):
    checks.ndim("row_lengths", 2, x=x)
    return _row_lengths("row_lengths", x)


if __name__ == "__main__":
    with torch_tiled.config(max_elements=8):
        assert row_lengths(torch.ones(5, 16)).tolist() == [4.0] * 5
    assert torch_tiled.stats()["row_lengths"].tiles > 1
