"""The product of [batch, 20064, 128] and its transpose, past 2**32 elements."""

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, unpatched
from torch_tiled.common.peak_memory import peak_memory
from torch_tiled.tiling.sampling import fetch

pytestmark = pytest.mark.slow

SIDE, INNER = 20064, 128


def factors(batch, dtype):
    return torch.randn(batch, SIDE, INNER).to(dtype), torch.randn(batch, SIDE, INNER).to(dtype)


def telling_rows(batch):
    """(matrix, row) on both sides of each multiple of 2**31 elements, and at the two ends."""
    rows = {0, batch * SIDE - 1}
    for element in range(2**31, batch * SIDE * SIDE, 2**31):
        rows |= {element // SIDE + step for step in (-1, 0, 1)}
    return [divmod(row, SIDE) for row in sorted(rows)]


def assert_row(found, q, k, matrix, row):
    expected = k[matrix].double() @ q[matrix, row].double()
    assert_close(found.double(), expected, rtol=torch.finfo(found.dtype).eps, atol=1e-4)


def test_whole_in_bfloat16():
    q, k = factors(11, torch.bfloat16)
    with peak_memory("cpu") as peak, expect_tiling("bmm"):
        scores = torch_tiled.bmm(q, k.mT)
    assert scores.numel() > 2**32
    assert peak.bytes - scores.nbytes <= 2**30
    for matrix, row in telling_rows(11):
        assert_row(scores[matrix, row], q, k, matrix, row)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_streamed(dtype):
    q, k = factors(32, dtype)
    unchecked, count = set(telling_rows(32)), 0
    with peak_memory("cpu") as peak:
        for (matrices, rows, _), tile in torch_tiled.iter_bmm(q, k.mT):
            count += tile.numel()
            for matrix, row in sorted(unchecked):
                if matrices.start <= matrix < matrices.stop and rows.start <= row < rows.stop:
                    assert_row(tile[matrix - matrices.start, row - rows.start], q, k, matrix, row)
                    unchecked.remove((matrix, row))
    assert count == 32 * SIDE * SIDE and not unchecked
    assert peak.bytes <= 2**30


def test_stock_bmm_on_mps_at_the_default_limits(mps):
    q, k = factors(11, torch.bfloat16)
    on_device = q.to(mps), k.to(mps).mT
    if simulated_mps.is_loaded():
        with unpatched(), pytest.raises(simulated_mps.Violation):
            torch.bmm(*on_device)
    with expect_tiling("bmm"):
        scores = torch.bmm(*on_device)
    for matrix, row in telling_rows(11):
        assert_row(fetch(scores[matrix, row]), q, k, matrix, row)
