"""Products that only a recent torch has on MPS. Their results are larger than their factors."""

import pytest
import torch
from torch.testing import assert_close

import torch_tiled
from tests.support.simulated_mps import skip_if_stock_lacks_a_kernel
from tests.support.simulated_mps.loading import ops_with_a_mac_kernel
from tests.support.tiling import expect_tiling, patched, tiny


def test_integer_products_are_tiled(device):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(64, 8), (8, 64)])
    if device.type == "cuda":
        pytest.skip("CUDA's kernel refuses small tiles")
    with skip_if_stock_lacks_a_kernel():
        torch._int_mm(a.to(device), b.to(device))
    with patched(device, ["int_mm"]), tiny(device, 1000), expect_tiling("int_mm"):
        found = torch._int_mm(a.to(device), b.to(device))
    assert_close(found.cpu(), a.int() @ b.int())


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [
        ((2, 32, 8), (2, 8, 32), None),
        ((32, 16), (16, 32), [8, 16]),
        ((64, 8), (2, 8, 32), [24, 64]),
        ((2, 32, 8), (8, 64), [24, 64]),
    ],
)
def test_grouped_products_go_to_the_host_once_their_result_is_too_large(left, right, ends, mps):
    if "_grouped_mm" not in ops_with_a_mac_kernel():
        pytest.skip("this torch has no MPS kernel for _grouped_mm")
    inputs = [torch.randn(left), torch.randn(right)]
    inputs += [torch.tensor(ends, dtype=torch.int32)] if ends else []
    expected = torch._grouped_mm(*inputs)
    for limit in (expected.numel(), expected.numel() - 1):
        torch_tiled.stats(reset=True)
        with tiny(mps, limit):
            found = torch._grouped_mm(*(each.to(mps) for each in inputs))
        assert_close(found.cpu(), expected)
        on_host = sum(each.calls_on_host for each in torch_tiled.stats().values())
        assert on_host == (limit < expected.numel())
