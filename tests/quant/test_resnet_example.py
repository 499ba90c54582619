import runpy

import pytest

from tests.support.processes import ROOT


@pytest.mark.slow
def test_the_8_bit_resnet_agrees_with_the_float_one():
    for package in ("skimage", "transformers"):
        pytest.importorskip(package)
    main = runpy.run_path(str(ROOT / "examples" / "resnet_qat.py"))["main"]
    assert main(["--device", "cpu", "--test-batches", "6"]) >= 0.75
