import pytest
import torch

import torch_tiled
from tests.support import simulated_mps
from tests.support.tiling import expect_tiling, patched, tiny, unpatched


@pytest.mark.parametrize(
    ("count", "bins", "max_elements"), [(300, 5, 100), (50, 8, 100), (3, 8192, None)]
)
def test_stock_histc_needs_its_override(count, bins, max_elements, mps):
    if count < 100 and torch.__version__ >= "2.15":
        pytest.skip("stock no longer has this fault")
    x = torch.randn(count)
    on_device, out = x.to(mps), torch.empty(0).to(mps)
    with tiny(mps, max_elements):
        if simulated_mps.is_loaded():
            with unpatched("histc"), pytest.raises(simulated_mps.Violation):
                torch.histc(on_device, bins)
        with expect_tiling(*["histc"] * (count > 100)):
            results = on_device.histc(bins), torch.histc(on_device, bins, out=out), out
    assert all(torch.equal(result.cpu(), torch.histc(x, bins)) for result in results)


def test_scratch_no_longer_grows_with_values_times_bins(mps):
    x = torch.randn(20_000).to(mps)
    with torch_tiled.config(memory_budget="1MB"), simulated_mps.watch() as seen:
        counts = torch.histc(x, 2048)
    assert counts.sum().item() == 20_000 and seen.peak_bytes <= 10**6 + counts.nbytes


def test_counts_that_stock_loses_or_refuses(device):
    one = torch.zeros(1).to(device)
    with patched(device.type, "histc"):
        assert torch.histc(one.expand(40_000_000), 1).item() == 40_000_000
        assert torch.histc(one.half().expand(5000), 1).item() == 5000
        assert torch.histc(one.bfloat16().expand(5000), 1).item() == 4992
        assert torch.histc(torch.tensor([0, 2, 2, 3]).to(device), 4).tolist() == [1, 0, 2, 1]


def test_safe_and_malformed_calls_reach_torch(mps):
    x = torch.randn(100).to(mps)
    torch_tiled.stats(reset=True)
    assert torch.histc(x, 10).sum().item() == 100
    with pytest.raises(RuntimeError, match="bins must be > 0"):
        torch.histc(x, 0)
    assert "histc" not in torch_tiled.stats()
