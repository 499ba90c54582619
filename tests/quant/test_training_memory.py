"""The claims of benchmarks/qat_memory.py, counted exactly."""

import pytest
import torch

from benchmarks.qat_memory import MOST_PEAK_RATIO, growth, resnet, step_peaks
from tests.support.memory import peak_cpu_bytes


@pytest.mark.parametrize(
    "depth, width, size", [(50, 4, 64), pytest.param(152, 64, 224, marks=pytest.mark.slow)]
)
def test_a_packed_step_takes_little_more_than_a_float_one(depth, width, size):
    peaks = step_peaks(resnet(depth, width), torch.randn(8, 3, size, size), peak_cpu_bytes)
    most = MOST_PEAK_RATIO * peaks["float"]
    assert max(peaks["learnt, packed"], peaks["fixed, packed"]) <= most
    assert min(peaks["learnt, unpacked"], peaks["torch.ao learnable"]) > most


@pytest.mark.parametrize("batches", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_stays_flat(batches):
    loops = growth(resnet(14, 2), torch.randn(2, 3, 32, 32), peak_cpu_bytes, [batches])
    assert len(loops) == 3
    for name, (short, long) in loops.items():
        assert 0 < long <= 1.01 * short, name
