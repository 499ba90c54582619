"""What a family of benchmarks declares."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

Check = Callable[[Any, Any], object]
"""`check(ours, theirs)` raises AssertionError if the two results differ."""

Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    full: bool = False  # also yield the cases and peers that take long
    scale: int = 1  # do this many times the work, in the same cases and the same order


def close(rtol: float = 1e-4, atol: float = 1e-4) -> Check:
    """Compare tensors or arrays, or sequences of them, whatever their dtypes and devices."""

    def check(ours: Any, theirs: Any) -> None:
        mine, other = (
            [torch.as_tensor(leaf).detach().cpu() for leaf in tree_leaves(result)]
            for result in (ours, theirs)
        )
        assert len(mine) == len(other), f"{len(mine)} results against {len(other)}"
        for a, b in zip(mine, other, strict=True):
            assert a.shape == b.shape, f"shape {tuple(a.shape)} against {tuple(b.shape)}"
            # In pieces, since the comparison takes several times the memory of what it compares.
            for pair in zip(a.flatten().split(2**20), b.flatten().split(2**20), strict=True):
                torch.testing.assert_close(
                    *pair, rtol=rtol, atol=atol, check_dtype=False, equal_nan=True
                )

    return check


_CLOSE = close()


@dataclass(frozen=True)
class Peer:
    """Another way to do a case's work. `run` takes the case's inputs."""

    name: str
    run: Callable[..., Any]
    _: KW_ONLY
    floor: float | None = None  # least speedup, its time over ours: "1.5x its time" is 1 / 1.5
    max_added_seconds: float | None = None  # most that we may take beyond its time
    max_peak_share: float | None = None  # most of its peak memory that ours may be
    requires: str | None = None  # a module that `run` imports; without it the peer is skipped
    prepare: Callable[..., Sequence[Any]] | None = None  # turns the inputs into its own, untimed
    context: Context = nullcontext  # entered around its calls, untimed
    check: Check | None = None  # in place of the case's
    cpu_only: bool = False


@dataclass(frozen=True)
class Case:
    """One piece of work. `inputs()` is called only if the case is chosen, then `run(*inputs)`."""

    name: str
    inputs: Callable[[], Sequence[Any]]
    run: Callable[..., Any]
    peers: Sequence[Peer] = ()
    _: KW_ONLY
    check: Check = _CLOSE
    context: Context = nullcontext  # entered around our calls, untimed
    flops: float | None = None
    bytes: float | None = None  # read and written, for work that memory bounds
    headline: str | None = None  # what the README and the picture call it, if they show it
    group: str | None = None  # the docs give all cases of this name one row, of ranges
