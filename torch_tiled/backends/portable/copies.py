"""A copy between any two layouts and dtypes, and a fill with zeros."""

from torch import Tensor

from torch_tiled.tiling import Input, Job, Output, axes_of, device_of, layout


def copy(source: Tensor, out: Tensor) -> Job:
    """out = source, which has the same shape."""
    order = layout.storage_order(out)
    source, out = layout.coalesce([source.permute(order), out.permute(order)])
    axes = axes_of("dim", out.shape)
    read, written = Input(source, axes), Output(out, axes)
    return Job(
        route="portable",
        device=device_of(out),
        axes=axes,
        operands=[read, written],
        kernel=lambda tile: tile.write(written).copy_(tile.read(read)),
        cost=100,
    )


def zero(out: Tensor) -> Job:
    values = layout.as_bag(out)
    axes = axes_of("dim", values.shape)
    written = Output(values, axes)
    return Job(
        route="portable",
        device=device_of(out),
        axes=axes,
        operands=[written],
        kernel=lambda tile: tile.write(written).zero_(),
        cost=100,
    )
