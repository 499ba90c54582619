import sys

import pytest
import torch

import torch_tiled
from tests.support.processes import run_python
from tests.support.tiling import expect_tiling, patched, unpatched
from torch_tiled.overrides.switches import patch_from_environment


def tiled_ops():
    torch_tiled.stats(reset=True)
    with torch_tiled.config(max_elements=8):
        torch.mm(torch.ones(4, 4), torch.ones(4, 4))
        torch.bmm(torch.ones(1, 4, 4), torch.ones(1, 4, 4))
    return list(torch_tiled.stats())


def test_the_import_patches_mps_only(mps):
    assert torch_tiled.is_patched()
    assert torch_tiled.is_patched(mps)
    assert not torch_tiled.is_patched("cpu")


def test_ops_are_switched_one_by_one():
    assert tiled_ops() == []
    with patched("cpu", ops=["mm"]):
        assert tiled_ops() == ["mm"]
        torch_tiled.patch("cpu")
        assert tiled_ops() == ["bmm", "mm"]
        torch_tiled.unpatch("cpu", ops="mm")
        assert tiled_ops() == ["bmm"]
    assert tiled_ops() == []


def test_every_name_may_be_patched_on_the_cpu():
    run_python(
        """
        import torch, torch_tiled.table
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
        x = torch.randn(9, 3, 8, requires_grad=True)
        expected = torch.autograd.grad(layer(x).sin().sum(), x)
        torch_tiled.patch("cpu", ops=torch_tiled.table.all_names())
        with torch_tiled.config(max_elements=100):
            torch.testing.assert_close(torch.autograd.grad(layer(x).sin().sum(), x), expected)
        assert torch_tiled.stats()["layer_norm_backward"].calls_tiled
        """
    )


def test_environment(monkeypatch):
    monkeypatch.setenv("TORCH_TILED_DEVICES", "none")
    with unpatched():
        patch_from_environment()
        assert not torch_tiled.is_patched()
    monkeypatch.setenv("TORCH_TILED_DEVICES", "mps, CPU")
    monkeypatch.setenv("TORCH_TILED_EXCLUDE", "bmm,dot")
    try:
        patch_from_environment()
        assert tiled_ops() == ["mm"]
    finally:
        torch_tiled.unpatch("cpu")


def test_unknown_names_list_the_known(monkeypatch):
    with pytest.raises(ValueError, match=r"'gpu'.*mps, cpu, cuda"):
        torch_tiled.patch("cpu", "gpu")
    with pytest.raises(ValueError, match=r"'bmn'.*bmm"):
        torch_tiled.patch("cpu", ops=["bmn"])
    monkeypatch.setenv("TORCH_TILED_EXCLUDE", "cdst")
    with pytest.raises(ValueError, match="TORCH_TILED_EXCLUDE: unknown op 'cdst'"):
        patch_from_environment()
    assert not torch_tiled.is_patched("cpu")


@pytest.mark.parametrize(
    "transform",
    [
        torch.inference_mode(),
        torch.autocast("cpu"),
        lambda f: torch.vmap(f),
        lambda f: lambda a: torch.func.jvp(f, (a,), (a,))[1],
        lambda f: torch.func.grad(lambda a: f(a).sum()),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
    ],
)
def test_the_patch_works_under_transforms(transform):
    a = torch.randint(3, (2, 2, 4, 4)).float()
    square = transform(lambda x: x @ x)
    expected = square(a)
    with patched("cpu"), torch_tiled.config(max_elements=16), expect_tiling("bmm"):
        result = square(a)
    assert result.dtype == expected.dtype
    assert torch.equal(result, expected)


@pytest.mark.skipif(sys.platform == "darwin", reason="needs a machine without mps")
def test_without_mps_the_import_changes_prints_and_loads_nothing():
    done = run_python(
        """
        import sys, torch
        table, loaded = torch._C._dispatch_dump("aten::bmm"), set(sys.modules)
        import torch_tiled
        assert not torch_tiled.is_patched()
        assert torch._C._dispatch_dump("aten::bmm") == table
        heavy = ("matplotlib", "tqdm", "psutil", "sympy", "torch._dynamo", "torch.ao", "numpy")
        heavy += ("torch_tiled.ops", "torch_tiled.backends")
        assert not [name for name in set(sys.modules) - loaded if name.startswith(heavy)]
        """
    )
    assert done.stdout == done.stderr == ""


def test_an_op_may_be_first_used_by_the_compiler_or_by_a_loaded_program(tmp_path):
    class Distances(torch.nn.Module):
        def forward(self, x):
            return torch_tiled.cdist(x, x)

    torch.export.save(torch.export.export(Distances(), (torch.ones(3, 2),)), tmp_path / "saved.pt2")
    run_python(
        f"""
        import torch, torch_tiled
        x = torch.randn(3, 2)
        compiled = torch.compile(lambda x: torch_tiled.mm(x, x.T), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), x @ x.T)
        loaded = torch.export.load("{tmp_path}/saved.pt2").module()
        torch.testing.assert_close(loaded(x), torch.cdist(x, x))
        assert set(torch_tiled.stats()) == {{"mm", "cdist"}}
        """
    )
