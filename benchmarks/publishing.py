"""Keeps the published figures in docs/benchmarks.json, and writes all that shows them."""

import json
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from . import harness, report
from .case import Options
from .harness import Outcome

ROOT = Path(__file__).parent.parent
FIGURES, PICTURE = "docs/benchmarks.json", "docs/benchmarks.png"
PAGE, README = "docs/benchmarks.md", "README.md"

# {"machine": ..., "gpu_machine": ..., "families": {family: {case: row}}}
Figures = dict[str, Any]
Column = Callable[[list[Any]], str]  # Gives its cell for a group of rows.


def load(root: Path) -> Figures:
    path = root / FIGURES
    return json.loads(path.read_text()) if path.exists() else {"machine": None, "families": {}}


def _key_of(machine: dict[str, Any]) -> str:
    """The family `gpu` is published from a GPU, and all others from a CPU."""
    return "machine" if machine["device"] == "cpu" else "gpu_machine"


def is_from_another_machine(figures: Figures, machine: dict[str, Any]) -> bool:
    stored = figures.get(_key_of(machine)) or machine
    return any(stored[fact] != machine[fact] for fact in ("cpu", "threads", "device", "pages"))


def publish(
    root: Path, machine: dict[str, Any], outcomes: dict[str, list[Outcome]], device: str = "cpu"
) -> None:
    """Cases that were not measured keep their figures, unless they no longer exist."""
    figures = load(root) | {_key_of(machine): machine}
    for family, measured in outcomes.items():
        if (family == "gpu") == (device == "cpu"):
            continue  # Its figures would pass for those of the other kind of device.
        rows = figures["families"].get(family, {}) | {each.case: _row(each) for each in measured}
        cases = harness.families()[family](Options(device, full=True))
        figures["families"][family] = {
            case.name: rows[case.name] | {"headline": case.headline, "group": case.group}
            for case in cases
            if case.name in rows
        }
    (root / FIGURES).write_text(json.dumps(figures, indent=1) + "\n")
    for path, text in pages(root, figures).items():
        path.write_text(text)
    bars = [
        (f"{row['headline']}, against {peer}", ratio)
        for row in _headlines(figures)
        for peer, ratio in row["speedups"].items()
    ]
    report.plot(figures["machine"] or machine, bars, root / PICTURE)


def pages(root: Path, figures: Figures) -> dict[Path, str]:
    """The text of each page, with its tables made from `figures`."""
    page = (root / PAGE).read_text()
    for key, describe in ("machine", _machine), ("gpu_machine", _gpu_machine):
        page = _with_block(page, key, describe(figures[key])) if figures.get(key) else page
    for family, rows in figures["families"].items():
        table_of = {"sweep": _sweep, "deferred": _first_calls, "deferred_programs": _peaks}
        page = _with_block(page, family, table_of.get(family, _family)(rows))
    headlines = [[row["headline"], _against_peers([row])] for row in _headlines(figures)]
    table = _table(["Work", "Speedup"], headlines)
    return {
        root / PAGE: page,
        root / README: _with_block((root / README).read_text(), "headlines", table),
    }


def _row(outcome: Outcome) -> dict[str, Any]:
    ours = outcome.ours
    added = {peer.name: peer.added_seconds for peer in outcome.peers}
    return {
        "seconds": float(f"{ours.median:.4g}"),
        "first_seconds": float(f"{ours.first_seconds:.3g}"),
        "spread": round(ours.spread, 2),
        "scratch_bytes": ours.scratch_bytes,
        "peak_shares": {
            peer.name: round(ours.peak_bytes / max(peer.peak_bytes, 1), 2) for peer in outcome.peers
        },
        "speedups": {
            peer.name: float(f"{peer.speedup:.3g}")
            for peer in outcome.peers
            if added[peer.name] is None
        },
        "added_seconds": {name: round(each, 8) for name, each in added.items() if each is not None},
    }


def _headlines(figures: Figures) -> list[dict[str, Any]]:
    families = figures["families"].values()
    return [row for rows in families for row in rows.values() if row["headline"]]


def _groups(rows: dict[str, dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for name, row in rows.items():
        groups.setdefault(row["group"] or name, []).append(row)
    return groups


def _sweep(rows: dict[str, dict[str, Any]]) -> str:
    cells = []
    for name, group in _groups(rows).items():
        ratios = [row["speedups"]["torch"] for row in group]
        cells.append([name, _ratio(min(ratios)), _ratio(statistics.median(ratios))])
    return _table(["Op", "Worst", "Median"], cells)


def _family(rows: dict[str, dict[str, Any]], *more: tuple[str, Column]) -> str:
    """`more` are further columns, each with its head."""
    columns: dict[str, Column]
    columns = dict([("Time", partial(_times, "seconds")), ("Speedup", _against_peers), *more])
    cells = [
        [name, *(column(group) for column in columns.values())]
        for name, group in _groups(rows).items()
    ]
    return _table(["Case", *columns], cells)


def _first_calls(rows: dict[str, dict[str, Any]]) -> str:
    def scratch(group: list[Any]) -> str:
        return f"{max(row['scratch_bytes'] for row in group) / 2**20:.0f} MiB"

    return _family(rows, ("First call", partial(_times, "first_seconds")), ("Scratch", scratch))


def _peaks(rows: dict[str, dict[str, Any]]) -> str:
    def shares(group: list[Any]) -> str:
        return _range([row["peak_shares"]["torch"] for row in group], "{:.0%}".format)

    return _family(rows, ("Of torch's peak", shares))


def _times(field: str, rows: list[dict[str, Any]]) -> str:
    return _range([row[field] for row in rows], report.duration)


def _against_peers(rows: list[dict[str, Any]]) -> str:
    def by_peer(field: str) -> dict[str, list[float]]:
        peers = {peer: None for row in rows for peer in row[field]}
        return {peer: [row[field][peer] for row in rows if peer in row[field]] for peer in peers}

    speedups = [f"{_range(each, _ratio)} {peer}" for peer, each in by_peer("speedups").items()]
    added = [
        f"adds {_range(each, report.duration)} to {peer}"
        for peer, each in by_peer("added_seconds").items()
    ]
    return "; ".join([*speedups, *added])


def _ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x" if ratio < 10 else f"{ratio:.0f}x"


def _range(values: list[float], show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys([show(min(values)), show(max(values))]))


def _machine(machine: dict[str, Any]) -> str:
    return _table(["Of this run", ""], [list(fact) for fact in report.facts(machine).items()])


def _gpu_machine(machine: dict[str, Any]) -> str:
    return f"The GPU is one {machine['device']}, with torch {machine['versions']['torch']}."


def _table(heads: list[str], rows: list[list[str]]) -> str:
    head, *lines = (f"| {' | '.join(row)} |" for row in [heads, *rows])
    return "\n".join([head, "|---" * len(heads) + "|", *lines])


def _with_block(text: str, name: str, content: str) -> str:
    """Replaces what stands between the block's two comments. A new one gets a section."""
    opening, closing = f"<!-- figures: {name} -->", "<!-- end of figures -->"
    if opening not in text:
        text += f"\n## {name.replace('_', ' ').capitalize()}\n\n{opening}{closing}\n"
    block = f"{opening}\n\n{content}\n\n{closing}"
    return re.sub(f"{opening}.*?{closing}", lambda _: block, text, count=1, flags=re.DOTALL)
