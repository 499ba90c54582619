"""Gathers move rows as longer words, and scatters start from their input a tile at a time."""

import pytest
import torch

from tests.support.tiling import expect_tiling, patched, playing, tiny

PICKS = [7, 0, 39, 7, *range(40)]


@pytest.fixture(autouse=True)
def _each_of_them_is_unsafe(mps):
    with playing("2.10"):
        yield


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.complex64])
@pytest.mark.parametrize(("first", "last"), [(0, 32), (16, 32), (1, 17), (0, 31)])
def test_selected_rows_keep_every_bit(dtype, first, last, device):
    """Random bytes hold NaNs of all kinds, also when they are read as doubles."""
    table = torch.randint(254, 256, (40, 32 * dtype.itemsize), dtype=torch.uint8)
    table[::2] = torch.randint(256, table[::2].shape)
    table, index = table.view(dtype), torch.tensor(PICKS)
    moved = table.to(device)[:, first:last], index.to(device)
    with patched(device, ["index_select"]), tiny(device, 200), expect_tiling("index_select"):
        found = moved[0].index_select(0, moved[1])
    assert torch.equal(bits(found), bits(table[index, first:last]))


def test_rows_at_an_odd_address():
    table = torch.frombuffer(bytearray(40 * 16 * 4 + 4), dtype=torch.float32, offset=4).view(40, 16)
    table.normal_()
    with patched("cpu", ["index_select"]), tiny("cpu", 200), expect_tiling("index_select"):
        found = table.index_select(0, torch.tensor(PICKS))
    assert torch.equal(found, table[PICKS])


@pytest.mark.parametrize("form", ["functional", "in place", "out", "out is the input"])
@pytest.mark.parametrize("columns", [16, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_scatter_keeps_what_it_does_not_reach(form, columns, dtype, device):
    table, values = (torch.randint(9, (n, 16)).to(dtype) for n in (50, 30))
    index = torch.randint(40, (30, columns))
    expected = table.scatter_add(0, index, values)
    table, index, values = (each.to(device) for each in (table, index, values))
    out = {"out": torch.empty_like(table), "out is the input": table}.get(form)
    with patched(device, ["scatter_add"]), tiny(device, 200), expect_tiling("scatter_add"):
        if form == "in place":
            found = table.scatter_add_(0, index, values)
        else:
            found = torch.scatter_add(table, 0, index, values, out=out)
    assert torch.equal(found.cpu(), expected)
