"""A whole tiled op, the length of each row. Comments say where each part would live."""

import torch

import torch_tiled
from torch_tiled.backends.routes import Routes
from torch_tiled.ops import checks
from torch_tiled.ops.primitive import Operator, Primitive, Result
from torch_tiled.tiling import Axis, Input, Job, Output, Temporary, device_of


# backends/portable/lengths.py
def measure(x, out):
    rows, columns = Axis("rows", x.shape[0]), Axis("columns", x.shape[1])
    values, lengths = Input(x, [rows, columns]), Output(out, [rows])

    def kernel(tile):
        total = tile.write(lengths).zero_()
        for step in tile.steps():
            total += step.read(values).square().sum(1)
        total.sqrt_()

    return Job(
        route="portable",
        device=device_of(x),
        axes=[rows, columns],
        reduced=[columns],
        operands=[values, lengths],
        temporaries=[Temporary([rows, columns], x.dtype), Temporary([rows], x.dtype)],
        kernel=kernel,
    )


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
