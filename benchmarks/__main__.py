"""The command line of the benchmarks."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from . import fairness, harness, machine, publishing, report
from .case import Options
from .harness import Effort, Outcome


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a peer's result differs from ours. A missed floor is only reported."""
    arguments = _parse(argv)
    text = sys.stderr if arguments.json == "-" else sys.stdout
    description = machine.describe(arguments.device)
    print(report.header(description), file=text, flush=True)
    root = publishing.ROOT
    if arguments.publish and publishing.is_from_another_machine(publishing.load(root), description):
        raise SystemExit(
            f"{publishing.FIGURES} holds the figures of another machine, device or number of "
            "threads. Delete it to publish a new set, or leave out --publish."
        )

    outcomes: dict[str, list[Outcome]] = {}
    for family in arguments.family:
        for outcome, lines in _run_family(family, arguments):
            outcomes.setdefault(family, []).append(outcome)
            print(lines, file=text, flush=True)
    if not outcomes:
        raise SystemExit("no case matches: --list shows their names")

    if arguments.json == "-":
        print(report.as_json(description, outcomes))
    elif arguments.json:
        Path(arguments.json).write_text(report.as_json(description, outcomes))
    if arguments.plot:
        report.plot(description, report.speedups(outcomes), arguments.plot)
    if any(outcome.disagreed for family in outcomes.values() for outcome in family):
        return 1
    if arguments.publish:
        publishing.publish(root, description, outcomes, arguments.device)
    return 0


def _run_family(family: str, arguments: argparse.Namespace) -> Iterator[tuple[Outcome, str]]:
    cases = harness.families()[family]
    options = Options(arguments.device, arguments.full)
    effort, scale = Effort(arguments.repeats, arguments.seconds), arguments.scale
    for case, larger in zip(
        cases(options), cases(dataclasses.replace(options, scale=scale)), strict=True
    ):
        if arguments.case and not any(part.lower() in case.name.lower() for part in arguments.case):
            continue
        outcome = harness.measure(case, options.device, effort, with_peers=scale == 1)
        yield outcome, report.table(outcome)
        if scale > 1:
            scaled = harness.measure(larger, options.device, effort, with_peers=False)
            yield scaled, f"{report.table(scaled)}\n{report.growth(outcome, scaled, scale)}"


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    families = harness.families()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measure torch_tiled beside its peers."
    )
    add = parser.add_argument
    add("family", nargs="*", help=f"any of {', '.join(families)}; all by default")
    add("--case", action="append", metavar="TEXT", help="only cases whose name contains this")
    add("--list", action="store_true", help="print the names of the cases")
    add("--device", default="cpu", help="cpu, mps or cuda")
    add("--full", action="store_true", help="add the larger cases and the slowest peers")
    add("--scale", type=_positive, default=1, metavar="N", help="compare with N times the work")
    add("--repeats", type=_positive, default=Effort.repeats, help="samples of each contender")
    add("--seconds", type=float, default=Effort.seconds, help="take fewer samples past this time")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, to stdout by default")
    add("--plot", nargs="?", const="benchmarks.png", type=Path, metavar="FILE", help="draw a plot")
    add("--publish", action="store_true", help="write the figures into the docs and the README")
    arguments = parser.parse_args(argv)

    arguments.family = arguments.family or list(families)
    if unknown := [name for name in arguments.family if name not in families]:
        parser.error(f"unknown family {unknown[0]!r}: choose from {', '.join(families)}")
    if (arguments.plot or arguments.publish) and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot and --publish need matplotlib: pip install matplotlib")
    if arguments.publish and arguments.scale > 1:
        parser.error("--publish takes the cases at their own size: leave out --scale")
    try:
        torch.empty(1, device=arguments.device)
    except (RuntimeError, AssertionError):
        parser.error(f"this machine has no device {arguments.device!r}")
    if arguments.list:
        for family in arguments.family:
            for case in families[family](Options(arguments.device, arguments.full)):
                print(f"{family}: {case.name}")
        parser.exit()
    return arguments


if __name__ == "__main__":
    fairness.restart_on_equal_terms()
    sys.exit(main())
