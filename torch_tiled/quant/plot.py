"""Draws a histogram with the ranges chosen from it. The only user of matplotlib."""

from collections.abc import Mapping
from typing import Any

from torch_tiled.quant.histogram import Histogram


def plot_histogram(histogram: Histogram, ranges: Mapping[str, tuple[float, float]], ax: Any) -> Any:
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot needs matplotlib: pip install 'torch_tiled[plot]'") from error
        _, ax = pyplot.subplots(layout="constrained")
    occupied = histogram.counts.nonzero()
    first, stop = int(occupied[0]), int(occupied[-1]) + 1
    counts, edges = histogram.counts[first:stop], histogram.edges[first : stop + 1]
    ax.stairs(counts.tolist(), edges.tolist(), fill=True, color="0.75")
    for number, (method, (low, high)) in enumerate(ranges.items()):
        ax.axvline(low, color=f"C{number}", label=f"{method}: {low:.4g} to {high:.4g}")
        ax.axvline(high, color=f"C{number}")
    # The tails decide the range, and only a logarithmic scale shows them.
    ax.set(xlabel="value", ylabel="count", yscale="log", ylim=(0.5, None))
    ax.legend()
    return ax
