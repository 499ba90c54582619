"""Neighbour searches at their real size, on real embeddings, and in the examples."""

import runpy
import subprocess
import sys

import pytest
import torch

import torch_tiled
from tests.support.memory import peak_cpu_bytes
from tests.support.neighbours import (
    LOOPBACK,
    assert_nearest,
    assert_same_but_for_near_ties,
    true_keys,
)
from tests.support.processes import ROOT, run_python
from tests.support.tiling import expect_tiling

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def test_a_search_whose_matrix_would_take_75_gib():
    queries, points = torch.randn(100_000, 100), torch.randn(200_000, 100)
    with peak_cpu_bytes() as peak, expect_tiling("knn"):
        found = torch_tiled.knn(queries, points, 3)
    assert peak.bytes - sum(each.nbytes for each in found) <= 64 * 2**20
    sample = torch.linspace(0, len(queries) - 1, 100).long()
    assert_nearest([each[sample] for each in found], queries[sample], points)


def test_agrees_with_scikit_learn_on_sentence_embeddings():
    pytest.importorskip("transformers")
    from sklearn.neighbors import NearestNeighbors

    example = runpy.run_path(EXAMPLES / "sentence_search.py")
    rows = example["embed"](example["reference_sentences"]())
    assert len(rows) > 1000
    for metric in ("cosine", "euclidean"):
        search = NearestNeighbors(algorithm="brute", metric=metric).fit(rows.double().numpy())
        distances, indices = map(torch.from_numpy, search.kneighbors(n_neighbors=10))
        keys = true_keys(rows, rows, metric, exclude_self=True)
        for backend in ("auto", "portable"):
            with torch_tiled.config(backend=backend):
                found = torch_tiled.knn(rows, rows, 10, metric=metric, exclude_self=True)
            assert_same_but_for_near_ties(found.indices, indices, *keys)
            torch.testing.assert_close(found.distances.double(), distances, rtol=1e-5, atol=1e-5)


def test_transe_example(tmp_path):
    pytest.importorskip("pykeen")
    program = "import runpy; runpy.run_path('examples/transe_ranking.py', run_name='__main__')"
    assert "that PyKEEN scores best" in run_python(program, PYSTOW_HOME=str(tmp_path)).stdout


def test_torchrun_example(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    options = "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = [*torchrun, *options, EXAMPLES / "sharded_search.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.stdout.count("nearest is point 59999, at 0.08") == 2, done.stdout + done.stderr
