"""Measures torch_tiled beside its peers: `python -m benchmarks --help`.

A family is a module of this package with a function `cases(options)` that yields `Case`s.
There is no index to edit:

    def cases(options: Options) -> Iterator[Case]:
        size = 2**20 * options.scale
        yield Case(
            f"sum of {size}",
            lambda: [torch.randn(size, device=options.device)],
            our_sum,
            [Peer("torch", torch.sum, floor=1.2), Peer("NumPy", numpy_sum, requires="numpy")],
            bytes=4 * size,
        )
"""

from .case import Case, Options, Peer, close
from .fairness import also_on_small_pages

__all__ = ["Case", "Options", "Peer", "also_on_small_pages", "close"]
