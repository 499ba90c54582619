import pytest
import torch

import torch_tiled
from torch_tiled.internals import TORCH_VERSION
from torch_tiled.table import Platform, faults
from torch_tiled.tiling import UNLIMITED, host, limits
from torch_tiled.tiling.devices import DeviceFacts

GIB = 2**30


def mps_limits(monkeypatch, **facts):
    monkeypatch.setattr(limits, "facts_for", lambda device: DeviceFacts(16 * GIB, 8 * GIB, **facts))
    with torch_tiled.config():  # Empties the cache of limits, before and after.
        return limits.limits_for(torch.device("mps"))


@pytest.mark.parametrize(
    ("macos", "expanded", "strided_out"),
    [
        (None, True, True),
        ((15, 3), True, True),
        ((26, 0), True, False),
        ((26, 4), False, False),
        ((27, 0), True, False),
        ((27, 0, 1), False, False),
    ],
)
def test_faults_follow_the_macos_version(macos, expanded, strided_out, monkeypatch):
    found = mps_limits(monkeypatch, macos=macos)
    platform = Platform(TORCH_VERSION, macos=macos)
    assert faults.EXPANDED_FACTOR.affects(platform) == expanded
    assert faults.STRIDED_OUT.affects(platform) == strided_out
    assert (found.max_elements, found.max_bytes, found.budget) == (2**31 - 1, 2**32 - 1, 2 * GIB)


@pytest.mark.parametrize(("family", "longest"), [(None, 16384), (8, 16384), (9, UNLIMITED)])
def test_inner_limit_follows_the_gpu(family, longest, monkeypatch):
    found = mps_limits(monkeypatch, apple_gpu_family=family)
    assert found.longest_inner(16, 32767, 16, torch.float32) == longest


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/one",
            "memory/jobs",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_container_limit_counts(membership, folder, names, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(membership + "\n")
    group = tmp_path / folder
    (group / "one").mkdir(parents=True)
    (group / "one" / names[0]).write_text("max\n")
    (group / names[0]).write_text("1000000\n")
    (group / names[1]).write_text("700000\n")
    (group / "memory.stat").write_text(f"anon 600000\n{names[2]} 100000\n")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host, "_limited_cgroups", host._limited_cgroups.__wrapped__)
    assert (host.capacity_bytes(), host.free_bytes()) == (1_000_000, 400_000)
