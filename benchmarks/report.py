"""Outcomes as text, as JSON and as a plot."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from .harness import Measurement, Outcome

_ROW = "  {:<32}{:>10}{:>8}{:>6}{:>11}{:>11}{:>9}  {}"
_NOTICEABLE_WAIT = 1.0  # seconds


def header(machine: dict[str, Any]) -> str:
    heads = _ROW.format("", "median", "spread", "runs", "peak", "scratch", "speedup", "floor")
    return "\n".join([*(f"{name}: {fact}" for name, fact in facts(machine).items()), "", heads])


def facts(machine: dict[str, Any]) -> dict[str, str]:
    line = "{cpu}, SIMD level {simd}, {threads} threads, {system}, on {device}, with {pages}"
    return {
        "Machine": line.format(**machine),
        "Versions": ", ".join(map(" ".join, machine["versions"].items())),
        "BLAS": "; ".join(map(" has ".join, machine["blas"].items())),
    }


def table(outcome: Outcome) -> str:
    title = outcome.case
    if outcome.rate is not None:
        title += f"  [{outcome.rate / 1e9:.1f} G{outcome.unit}/s,"
        title += f" {outcome.share_of_peak:.0%} of the measured peak]"
    lines = [title, *map(_row, [outcome.ours, *outcome.peers])]
    if outcome.ours.first_seconds > outcome.ours.median + _NOTICEABLE_WAIT:
        lines.append(
            f"  {outcome.ours.name}: its first call took {duration(outcome.ours.first_seconds)}"
        )
    lines += [f"  {peer}: skipped, {why}" for peer, why in outcome.skipped.items()]
    lines += [f"  {peer}: RESULT DIFFERS, {how}" for peer, how in outcome.disagreed.items()]
    return "\n".join(lines)


def growth(base: Outcome, scaled: Outcome, scale: int) -> str:
    before, after = base.ours, scaled.ours
    return (
        f"  {scale}x the work: {after.median / before.median:.1f}x the time, "
        f"scratch {mebibytes(before.scratch_bytes)} -> {mebibytes(after.scratch_bytes)}"
    )


def _row(measured: Measurement) -> str:
    verdict = "met" if measured.floor_met else "MISSED"
    return _ROW.format(
        measured.name,
        duration(measured.median),
        f"{measured.spread:.0%}",
        len(measured.samples),
        mebibytes(measured.peak_bytes),
        mebibytes(measured.scratch_bytes),
        "" if measured.speedup is None else f"{measured.speedup:.2f}x",
        "" if measured.floor is None else f"{measured.floor}: {verdict}",
    ).rstrip()


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"


def as_json(machine: dict[str, Any], outcomes: dict[str, list[Outcome]]) -> str:
    def encode(record: Any) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(record)]
        if isinstance(record, Measurement):
            names += ["median", "spread", "scratch_bytes"]
        return {name: getattr(record, name) for name in names}

    return json.dumps({"machine": machine, "families": outcomes}, default=encode, indent=2)


def speedups(outcomes: dict[str, list[Outcome]]) -> list[tuple[str, float]]:
    return [
        (f"{outcome.case}, against {peer.name}", peer.speedup)
        for family in outcomes.values()
        for outcome in family
        for peer in outcome.peers
        if peer.speedup is not None
    ]


def plot(machine: dict[str, Any], bars: list[tuple[str, float]], path: Path) -> None:
    """A bar for each label and speedup, on a logarithmic axis."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(10, 1.4 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for row, (_, speedup) in enumerate(bars):
        bar = axes.barh(row, speedup - 1, left=1, color="#2a78b5" if speedup >= 1 else "#d9822b")
        axes.bar_label(bar, [f"{speedup:.3g}x"], padding=3)
    axes.set_yticks(range(len(bars)), [label for label, _ in bars])
    axes.set(xscale="log", xlabel="speedup of torch_tiled", ylim=(len(bars) - 0.4, -0.6))
    axes.use_sticky_edges = False
    axes.margins(x=0.15)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("{cpu}, {simd}, {threads} threads, on {device}".format(**machine))
    figure.savefig(path, dpi=120)
