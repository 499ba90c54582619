"""Runs a case: checks each peer's result against ours, then times them all in turn."""

import importlib
import math
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_tiled import Deferred
from torch_tiled.common.peak_memory import peak_memory

from . import fairness, machine
from .case import Case, Context, Options, Peer

OURS = "torch_tiled"
# In seconds. A quicker call is looped, and on a GPU until the wake from idling hardly counts.
SHORTEST_SAMPLE, SHORTEST_GPU_SAMPLE = 0.01, 0.2
LEAST_SAMPLES = 3


@dataclass(frozen=True)
class Effort:
    """Each contender gets `repeats` samples or as many as fit in `seconds`, but never under 3."""

    repeats: int = 7
    seconds: float = 2.0


@dataclass
class Measurement:
    name: str
    samples: list[float] = field(default_factory=list)  # seconds a call
    first_seconds: float = 0.0  # of the very first call, with all that it loads and compiles
    peak_bytes: int = 0  # above the inputs
    result_bytes: int = 0
    speedup: float | None = None  # of ours over this peer
    added_seconds: float | None = None  # ours beyond this peer's, where the floor is on that
    floor: str | None = None
    floor_met: bool | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The range of the middle half of the samples, as a share of the median."""
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median

    @property
    def scratch_bytes(self) -> int:
        return max(0, self.peak_bytes - self.result_bytes)


@dataclass
class Outcome:
    case: str
    ours: Measurement
    peers: list[Measurement] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # peer: why
    disagreed: dict[str, str] = field(default_factory=dict)  # peer: how
    rate: float | None = None  # ours, in `unit` a second
    unit: str | None = None
    share_of_peak: float | None = None


def families() -> dict[str, Callable[[Options], Iterator[Case]]]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {
        name: importlib.import_module(f"{__package__}.{name}")
        for name in names
        if not name.startswith("_")
    }
    return {name: module.cases for name, module in modules.items() if hasattr(module, "cases")}


class _Contender:
    def __init__(
        self, name: str, run: Callable[..., Any], inputs: Sequence[Any], context: Context, on: str
    ) -> None:
        self.measurement = Measurement(name)
        self._run, self._inputs, self._context, self._device = run, inputs, context, on
        self._loops = 1
        self._first_seconds = 0.0

    def first_call(self) -> Any:
        with self._context(), peak_memory(self._device) as peak:
            self._first_seconds, result = self._time(1)
        self.measurement.first_seconds = self.measurement.first_seconds or self._first_seconds
        self.measurement.peak_bytes = peak.bytes
        self.measurement.result_bytes = sum(getattr(x, "nbytes", 0) for x in tree_leaves(result))
        return result

    def prepare(self, effort: Effort) -> int:
        """Returns how many samples to take. The first call was the warm-up, and is never one."""
        self.first_call()  # again, without what only the first one loads
        with self._context():
            seconds = self._first_seconds
            shortest = SHORTEST_SAMPLE if self._device == "cpu" else SHORTEST_GPU_SAMPLE
            while seconds < shortest:
                self._loops = math.ceil(self._loops * 1.5 * shortest / max(seconds, 1e-7))
                seconds, _ = self._time(self._loops)
        return max(LEAST_SAMPLES, min(effort.repeats, int(effort.seconds / seconds)))

    def sample(self) -> None:
        with self._context():
            self.measurement.samples.append(self._time(self._loops)[0] / self._loops)

    def _time(self, loops: int) -> tuple[float, Any]:
        run, inputs = self._run, self._inputs
        machine.wait_until_idle(self._device)
        start = time.perf_counter()
        for _ in range(loops):
            result = run(*inputs)
        for each in tree_leaves(result):
            if isinstance(each, Deferred):  # Its work is still to be done.
                each.materialize()
        machine.synchronize(self._device)
        return time.perf_counter() - start, result


def measure(case: Case, device: str, effort: Effort, *, with_peers: bool = True) -> Outcome:
    torch.manual_seed(0)
    inputs = case.inputs()
    ours = _Contender(OURS, case.run, inputs, case.context, device)
    outcome = Outcome(case.name, ours.measurement)
    peers = [peer for peer in case.peers if with_peers and _can_run(peer, device, outcome)]

    with fairness.same_threads_everywhere():
        rivals = _agreeing(case, peers, inputs, ours.first_call(), device, outcome)
        contenders = [ours, *(contender for _, contender in rivals)]
        counts = [contender.prepare(effort) for contender in contenders]
        for turn in range(max(counts)):  # in turn, so that a busy moment hits all alike
            for contender, count in zip(contenders, counts, strict=True):
                if turn < count:
                    contender.sample()

    outcome.peers = [_judged(peer, rival.measurement, outcome.ours) for peer, rival in rivals]
    for work, unit, peak in (
        (case.bytes, "B", machine.peak_bandwidth),
        (case.flops, "FLOP", machine.peak_flops),
    ):
        if work:
            outcome.rate, outcome.unit = work / outcome.ours.median, unit
            outcome.share_of_peak = outcome.rate / peak(device)
    return outcome


def _can_run(peer: Peer, device: str, outcome: Outcome) -> bool:
    if peer.cpu_only and device != "cpu":
        outcome.skipped[peer.name] = "runs on the CPU only"
    elif peer.requires:
        try:
            importlib.import_module(peer.requires)
        except ImportError as error:
            outcome.skipped[peer.name] = str(error)
    return peer.name not in outcome.skipped


def _agreeing(
    case: Case, peers: list[Peer], inputs: Sequence[Any], ours: Any, device: str, outcome: Outcome
) -> list[tuple[Peer, _Contender]]:
    rivals = []
    for peer in peers:
        own_inputs = peer.prepare(*inputs) if peer.prepare else inputs
        rival = _Contender(peer.name, peer.run, own_inputs, peer.context, device)
        try:
            agrees = (peer.check or case.check)(ours, rival.first_call())
            assert agrees is not False, "the check returned False"
        except AssertionError as error:
            outcome.disagreed[peer.name] = " ".join(str(error).split())
        except (RuntimeError, MemoryError) as error:  # stock torch at sizes that need tiling
            outcome.skipped[peer.name] = f"failed with {error!r}"
        else:
            rivals.append((peer, rival))
    return rivals


def _judged(peer: Peer, theirs: Measurement, ours: Measurement) -> Measurement:
    theirs.speedup = theirs.median / ours.median
    if peer.floor is not None:
        theirs.floor, theirs.floor_met = f"{peer.floor:.3g}x", theirs.speedup >= peer.floor
    elif peer.max_added_seconds is not None:
        added = theirs.added_seconds = ours.median - theirs.median
        theirs.floor = f"adds {added * 1e6:.1f} of {peer.max_added_seconds * 1e6:g} us"
        theirs.floor_met = added <= peer.max_added_seconds
    if peer.max_peak_share is not None:
        share = ours.peak_bytes / max(theirs.peak_bytes, 1)
        floors = theirs.floor, f"peak {share:.2f} of {peer.max_peak_share:.2g}"
        theirs.floor = ", ".join(filter(None, floors))
        theirs.floor_met = theirs.floor_met is not False and share <= peer.max_peak_share
    return theirs
