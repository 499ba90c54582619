import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import (
    Case,
    Options,
    Peer,
    also_on_small_pages,
    close,
    fairness,
    harness,
    machine,
    publishing,
)
from benchmarks.__main__ import main
from torch_tiled.common.peak_memory import peak_memory

QUICK = harness.Effort(repeats=2, seconds=10)


def sleeper(seconds, result=1.0):
    def run():
        time.sleep(seconds)
        return torch.tensor(result)

    return run


def measure(*peers, run=sleeper(0.01), effort=QUICK, **details):  # noqa: B008
    return harness.measure(Case("case", tuple, run, peers, **details), "cpu", effort)


def test_floors_are_judged_by_the_ratio_of_medians():
    outcome = measure(
        Peer("low", sleeper(0.02), floor=1e-3),
        Peer("high", sleeper(0.02), floor=1e3),
        Peer("added", sleeper(0.02), max_added_seconds=5),
    )
    assert [peer.floor_met for peer in outcome.peers] == [True, False, True]
    assert outcome.peers[0].speedup == outcome.peers[0].median / outcome.ours.median
    assert outcome.peers[0].median >= 0.02


def test_a_peer_that_differs_is_not_timed():
    outcome = measure(
        Peer("wrong", sleeper(0, result=2.0)),
        Peer("rejected", sleeper(0), check=lambda ours, theirs: False),
    )
    assert list(outcome.disagreed) == ["wrong", "rejected"]
    assert not outcome.peers


def test_a_missing_or_failing_peer_is_skipped_by_name():
    outcome = measure(
        Peer("absent", sleeper(0), requires="no_such_module"),
        Peer("failing", lambda: torch.ones(2) @ torch.ones(3)),
    )
    assert list(outcome.skipped) == ["absent", "failing"]
    assert "no_such_module" in outcome.skipped["absent"]


def test_contenders_take_turns_inside_their_contexts():
    entered = []

    def context(name):
        return lambda: contextlib.nullcontext(entered.append(name))

    measure(Peer("peer", sleeper(0.01), context=context("peer")), context=context("ours"))
    assert entered[-4:] == ["ours", "peer", "ours", "peer"]


@pytest.mark.parametrize("first_seconds", [0.02, 0.2])
def test_a_slow_peer_is_warmed_and_sampled_three_times(monkeypatch, first_seconds):
    now, calls = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(seconds):
        now[0] += seconds
        return torch.ones(())

    def slow():
        calls.append(None)
        return taking(first_seconds if len(calls) == 1 else 0.015)

    effort = harness.Effort(repeats=1, seconds=0.01)
    outcome = measure(Peer("slow", slow), run=lambda: taking(0.02), effort=effort)
    assert outcome.peers[0].samples == pytest.approx([0.015] * 3)


@pytest.mark.parametrize(
    ("capability", "chosen", "expected"),
    [
        ("AVX2", "Prescott", "Haswell"),
        ("AVX512", "Prescott", "SkylakeX"),
        ("AVX512", "Zen", "SkylakeX"),
        ("AVX2", "Zen", None),
        ("DEFAULT", "neoversen1", None),
    ],
)
def test_a_blas_that_mistakes_the_cpu_is_told(monkeypatch, capability, chosen, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(fairness, "_openblas_kernels", lambda: {"a": "SkylakeX", "b": chosen})
    assert fairness.environment().get("OPENBLAS_CORETYPE") == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a choice of pages")
def test_only_the_twin_of_a_peer_goes_without_huge_pages():
    def may_have_huge_pages():
        return "THP_enabled:\t1" in Path("/proc/self/status").read_text()

    peer, twin = also_on_small_pages(Peer("torch", torch.sum, floor=2))
    assert (peer.floor, twin.floor) == (2, None)
    with twin.context():
        assert not may_have_huge_pages()
    with peer.context():
        assert may_have_huge_pages()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a choice of pages")
def test_the_command_starts_again_on_equal_pages():
    command = [sys.executable, "-m", "benchmarks", "histograms", "--case", "rows", "--json"]
    printed = subprocess.check_output(command, cwd=publishing.ROOT)
    described = json.loads(printed)["machine"]
    assert described["pages"] == "huge pages for all"
    assert described["blas"]["torch"] and described["blas"]["numpy"].startswith("OpenBLAS for ")


def test_share_of_the_peak(monkeypatch):
    monkeypatch.setattr(machine, "peak_flops", lambda device: 1e6)
    outcome = measure(flops=500)
    assert outcome.share_of_peak == pytest.approx(500 / outcome.ours.median / 1e6)


def test_peak_memory_sees_a_freed_temporary():
    with peak_memory("cpu") as peak:
        temporary = torch.ones(2**24)
        time.sleep(0.05)
        del temporary
    assert peak.bytes == pytest.approx(2**26, rel=0.2)


def test_close_compares_shapes_and_every_result():
    close()((torch.ones(2), torch.arange(2)), (torch.ones(2).double().numpy(), torch.arange(2)))
    for theirs in [torch.ones(1, 2), torch.tensor([1, 1.1]), (torch.ones(2), torch.ones(2))]:
        with pytest.raises(AssertionError):
            close()(torch.ones(2), theirs)


@pytest.mark.parametrize("family", harness.families())
def test_each_family_yields_as_many_cases_at_any_scale(family):
    cases = harness.families()[family]
    names = [case.name for case in cases(Options())]
    assert len(set(names)) == len(names) == len(list(cases(Options(scale=2)))) > 0


def test_the_docs_show_the_published_figures():
    figures = publishing.load(publishing.ROOT)
    for path, text in publishing.pages(publishing.ROOT, figures).items():
        assert path.read_text() == text, path.name


class TestCommandLine:
    @pytest.fixture(autouse=True)
    def one_small_family(self, monkeypatch):
        def cases(options):
            size = 8 * options.scale
            inputs, peers = lambda: [torch.ones(size)], [Peer("loop", sum)]
            yield Case(f"sum {size}", inputs, torch.sum, peers, headline="A short sum")
            yield Case("largest", inputs, torch.max, [Peer("loop", max)])
            yield Case("broken", lambda: [torch.ones(3)], torch.sum, [Peer("mean", torch.mean)])

        monkeypatch.setattr(harness, "families", lambda: {"sums": cases})
        monkeypatch.setattr(fairness, "blas_kernels", lambda: {"torch": "a BLAS"})

    @pytest.fixture
    def root(self, monkeypatch, tmp_path):
        (tmp_path / "docs").mkdir()
        block = "<!-- figures: {} -->\nold\n<!-- end of figures -->\n".format
        (tmp_path / "README.md").write_text(f"Before\n{block('headlines')}After\n")
        (tmp_path / publishing.PAGE).write_text(block("machine"))
        monkeypatch.setattr(publishing, "ROOT", tmp_path)
        return tmp_path

    def test_the_gpu_cases_are_not_published_from_a_cpu(self, root, monkeypatch):
        families = harness.families()
        monkeypatch.setattr(harness, "families", lambda: families | {"gpu": families["sums"]})
        main(["--case", "sum", "--publish"])
        assert list(publishing.load(root)["families"]) == ["sums"]

    def test_a_gpu_publishes_its_own_family_beside_the_cpus(self, root, monkeypatch):
        families = harness.families()
        monkeypatch.setattr(harness, "families", lambda: families | {"gpu": families["sums"]})
        main(["sums", "--case", "sum", "--publish"])
        before, card = publishing.load(root), machine.describe("cpu") | {"device": "Abacus 9"}
        assert not publishing.is_from_another_machine(before, card)
        outcomes = [harness.measure(next(families["sums"](Options())), "cpu", QUICK)]
        publishing.publish(root, card, {"gpu": outcomes, "sums": outcomes}, "cuda")
        after = publishing.load(root)
        assert after["families"].pop("gpu") and after == before | {"gpu_machine": card}
        assert "one Abacus 9" in (root / publishing.PAGE).read_text()

    def test_publishing_one_case_keeps_the_others(self, root):
        main(["--case", "largest", "--publish"])
        first = publishing.load(root)["families"]["sums"]["largest"]
        main(["--case", "sum", "--publish"])
        rows = publishing.load(root)["families"]["sums"]
        assert list(rows) == ["sum 8", "largest"] and rows["largest"] == first
        page, readme = ((root / name).read_text() for name in (publishing.PAGE, "README.md"))
        assert page.count("## Sums") == page.count("| largest |") == page.count("| sum 8 |") == 1
        [shown] = re.findall(r"\| A short sum \| ([\d.]+)x loop \|", readme)
        assert float(shown) == pytest.approx(rows["sum 8"]["speedups"]["loop"], 0.05, 0.005)
        assert readme.startswith("Before") and readme.endswith("After\n")
        assert "largest" not in readme and "old" not in readme + page
        assert (root / publishing.PICTURE).read_bytes().startswith(b"\x89PNG")

    def test_a_group_of_cases_is_one_row_of_ranges(self, root):
        def row(seconds, speedup, added):
            against = {"speedups": {"loop": speedup}, "added_seconds": {"torch": added}}
            return {"seconds": seconds, "headline": None, "group": "both", **against}

        rows = {"one": row(0.002, 31.2, 1e-6), "other": row(0.001, 1.5, 1e-6)}
        figures = {"machine": machine.describe("cpu"), "families": {"sums": rows}}
        page = publishing.pages(root, figures)[root / publishing.PAGE]
        assert "| both | 1.0 ms to 2.0 ms | 1.50x to 31x loop; adds 1.0 us to torch |" in page

    def test_the_sweep_gives_the_worst_and_the_median_of_each_op(self, root):
        rows = {
            str(ratio): {"speedups": {"torch": ratio}, "headline": None, "group": "mm"}
            for ratio in (1.1, 30, 0.8)
        }
        figures = {"machine": machine.describe("cpu"), "families": {"sweep": rows}}
        assert "| mm | 0.80x | 1.10x |" in publishing.pages(root, figures)[root / publishing.PAGE]

    def test_wrong_results_and_other_machines_are_not_published(self, root):
        assert main(["--case", "broken", "--publish"]) == 1
        assert not (root / publishing.FIGURES).exists()
        other = machine.describe("cpu") | {"cpu": "an abacus"}
        (root / publishing.FIGURES).write_text(json.dumps({"machine": other, "families": {}}))
        with pytest.raises(SystemExit, match="another machine"):
            main(["--case", "sum", "--publish"])

    def test_json_and_plot(self, capsys, tmp_path):
        plot = tmp_path / "plot.png"
        assert main(["sums", "--case", "sum", "--repeats", "2", "--json", "--plot", str(plot)]) == 0
        printed = capsys.readouterr()
        written = json.loads(printed.out)
        [outcome] = written["families"]["sums"]
        assert outcome["peers"][0]["speedup"] > 0
        assert written["machine"]["cpu"] in printed.err
        assert plot.read_bytes().startswith(b"\x89PNG")

    def test_a_differing_result_fails_the_run(self, capsys):
        assert main(["--case", "broken", "--repeats", "1"]) == 1
        assert "mean: RESULT DIFFERS" in capsys.readouterr().out

    def test_scale(self, capsys):
        main(["--case", "sum", "--scale", "10", "--repeats", "1"])
        printed = capsys.readouterr().out
        assert "sum 80" in printed
        assert "10x the work" in printed

    @pytest.mark.parametrize(
        "argv", [["knots"], ["--scale", "0"], ["--device", "abacus"], ["--case", "nothing"]]
    )
    def test_bad_arguments(self, argv):
        with pytest.raises(SystemExit) as exit:
            main(argv)
        assert exit.value.code
