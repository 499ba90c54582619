import contextlib
import json
import time

import pytest
import torch

from benchmarks import Case, Options, Peer, close, harness, machine
from benchmarks.__main__ import main
from torch_tiled.peak_memory import peak_memory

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


def test_a_very_slow_peer_runs_once():
    calls = []

    def slow():
        calls.append(None)
        return sleeper(0.2)()

    outcome = measure(Peer("slow", slow), effort=harness.Effort(repeats=3, seconds=0.15))
    assert len(calls) == len(outcome.peers[0].samples) == 1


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


class TestCommandLine:
    @pytest.fixture(autouse=True)
    def one_small_family(self, monkeypatch):
        def cases(options):
            size = 8 * options.scale
            yield Case(f"sum {size}", lambda: [torch.ones(size)], torch.sum, [Peer("loop", sum)])
            yield Case("broken", lambda: [torch.ones(3)], torch.sum, [Peer("mean", torch.mean)])

        monkeypatch.setattr(harness, "families", lambda: {"sums": cases})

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
