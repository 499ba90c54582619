"""NF4Tensor among torch's tools, and its stored form."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.memory import peak_cpu_bytes
from tests.support.nf4 import assert_same_bits
from tests.support.processes import run_python
from torch_tiled import quant
from torch_tiled.backends.shared.nf4_layout import LEVELS
from torch_tiled.quant import NF4Linear, NF4Tensor, to_nf4

VERSION_1 = Path(__file__).parent / "stored" / "nf4_v1.pt"


@pytest.fixture(params=[False, True], ids=["plain", "double_quant"])
def weight(request):
    return to_nf4(torch.randn(70, 96).bfloat16(), block_size=32, double_quant=request.param)


def saved_and_loaded(value, is_zipped=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=is_zipped)
    file.seek(0)
    return torch.load(file, weights_only=is_zipped or torch.__version__ < "2.15")


@pytest.mark.parametrize(
    "duplicate",
    [
        torch.clone,
        copy.deepcopy,
        saved_and_loaded,
        lambda w: saved_and_loaded(w, is_zipped=False),
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: w.to("cpu", copy=True),
        lambda w: torch.empty_like(w).copy_(w),
    ],
)
def test_a_duplicate_is_equal_and_independent(weight, duplicate):
    twin, values = duplicate(weight), weight.dequantize()
    assert_same_bits(twin, weight)
    twin.copy_(torch.ones(weight.shape))
    assert torch.equal(weight.dequantize(), values)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_parameter_stays_one_and_stays_shared(weight, duplicate):
    parameter = nn.Parameter(weight, requires_grad=False)
    first, second = duplicate([parameter, parameter])
    assert first is second
    assert isinstance(first, nn.Parameter) and not first.requires_grad
    assert_same_bits(first, weight)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_to_moves_the_packed_data_and_changes_only_the_label(weight, mps, mode):
    with mode():
        moved = weight.to(mps, torch.float16)
        assert moved.is_mps and moved.codes.is_mps and moved.dtype == torch.float16
        assert torch.equal(moved.dequantize().cpu(), weight.dequantize(torch.float16))
        assert_same_bits(moved.cpu().bfloat16(), weight)
        assert weight.to("cpu") is weight


def test_views_and_copies_in_inference_mode(weight):
    source = torch.randn(weight.shape).bfloat16()
    with torch.inference_mode():
        weight.detach().view(-1).copy_(source.view(-1))
        made_inside = weight.clone()
    expected = to_nf4(source, block_size=32, double_quant=weight.double_quant)
    assert_same_bits(weight, expected)
    assert_same_bits(made_inside.detach(), expected)


def test_assigning_data_and_sharing_memory(weight):
    layer = NF4Linear(64, 2)
    layer.weight.data = weight
    assert_same_bits(layer.weight, weight)
    assert not layer.weight.is_shared()
    assert layer.share_memory().weight.is_shared() and weight.scales.is_shared()


def test_a_dense_tensor_takes_the_values(weight):
    assert torch.equal(torch.empty(weight.shape).copy_(weight), weight.dequantize().float())
    assert torch.equal(torch.dequantize(weight), weight.dequantize())


@pytest.mark.parametrize("how", ["to_empty", "assign", "mapped", "safetensors"])
def test_a_model_built_on_meta_loads_a_dense_checkpoint(how, tmp_path):
    dense, path = nn.Linear(96, 70), tmp_path / "dense"
    with torch.device("meta"):
        layer = NF4Linear(96, 70, double_quant=True)
    assert layer(torch.empty(3, 96, device="meta")).shape == (3, 70)
    state = dense.state_dict()
    if how == "mapped":
        torch.save(state, path)
        state = torch.load(path, mmap=True)
    elif how == "safetensors":
        safetensors = pytest.importorskip("safetensors.torch")
        safetensors.save_file(state, path)
        state = safetensors.load_file(path)
    if how != "assign":
        layer.to_empty(device="cpu")
    layer.load_state_dict(state, assign=how == "assign")
    assert_same_bits(layer.weight, to_nf4(dense.weight, double_quant=True))
    assert not layer.weight.requires_grad and torch.equal(layer.bias, dense.bias)


def test_compiles_whole(weight):
    def work(weight, dense, x):
        weight.copy_(dense)
        fresh = to_nf4(dense, double_quant=True)
        return nn.functional.linear(x, weight), weight.dequantize(), fresh

    dense, x, twin = torch.randn(70, 96).bfloat16(), torch.randn(2, 96).bfloat16(), weight.clone()
    *found, fresh = torch.compile(work, fullgraph=True, backend="aot_eager")(weight, dense, x)
    *expected, expected_fresh = work(twin, dense, x)
    assert all(map(torch.equal, found, expected))
    assert_same_bits(fresh, expected_fresh)
    assert_same_bits(weight, twin)


def test_version_1_still_opens():
    """The file is never to be made again: it stands for what users have stored."""
    stored = torch.load(VERSION_1, weights_only=True)
    assert set(stored) == {"plain", "double_quant"}
    for weight, values in stored.values():
        assert isinstance(weight, NF4Tensor)
        assert torch.equal(weight.dequantize(), values)
    assert stored["plain"][1][0, :16].tolist() == list(LEVELS)


def test_a_bare_import_is_light_and_lets_torch_load_it():
    run_python(f"""
        import sys, torch, torch_tiled
        assert not [name for name in sys.modules if "nf4" in name]
        weight, values = torch.load({str(VERSION_1)!r}, weights_only=True)["double_quant"]
        assert torch.equal(weight.dequantize(), values)
    """)


class Edited:
    """Pickles as a weight would, with some fields changed."""

    def __init__(self, weight, edit):
        self.load, (self.stored,) = weight.__reduce_ex__(2)
        edit(self.stored)

    def __reduce__(self):
        return self.load, (self.stored,)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.update(version=2), "version 2.*Upgrade"),
        (lambda s: s.pop("version"), "not a version"),
        (lambda s: s.pop("scales"), "lacks scales"),
        (lambda s: s.update(codes=s["codes"][:-1]), r"\[3360\] as codes, but has .*\[3359\]"),
        (lambda s: s.update(scales=s["scales"].float()), "as scales"),
        (lambda s: s.update(group_scales=None), "as scales"),
        (lambda s: s.update(offset=None), "as offset"),
        (lambda s: s.update(offset=s["offset"] / 0), "NaN or infinity in offset"),
        (lambda s: s.update(shape=[71, 96]), "inconsistent"),
        (lambda s: s.update(shape=[-70, -96]), "not a shape"),
        (lambda s: s.update(block_size=128), "inconsistent"),
        (lambda s: s.update(block_size=0), "block_size"),
        (lambda s: s.update(dtype="int8"), "dtype 'int8'"),
    ],
)
def test_damaged_data_is_refused(edit, message):
    weight = quant.to_nf4(torch.randn(70, 96), double_quant=True)
    with pytest.raises(ValueError, match=f"torch.load: .*{message}"):
        saved_and_loaded(Edited(weight, edit))


def test_an_nf4_source_that_overflows_the_dtype_is_refused(device):
    dense = torch.randn(4, 64)
    weight = to_nf4(dense.half(), device=device).copy_(to_nf4(dense))
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        weight.copy_(to_nf4(dense * 1e6))
    assert_same_bits(weight.cpu(), to_nf4(dense).half())


@pytest.mark.parametrize("target_device", ["cpu", "mps"])
def test_a_dense_tensor_on_any_device_takes_the_values(weight, device, target_device, mps):
    expected = weight.dequantize()
    for target in (torch.empty_like(expected), torch.empty(96, 70).T):
        target = target.to(target_device)
        version = target._version
        assert torch.equal(target.copy_(weight.to(device)).cpu().bfloat16(), expected)
        assert target._version > version


def test_loading_into_a_dense_layer_makes_no_dense_copy():
    layer, stored = nn.Linear(256, 256), NF4Linear(256, 256).state_dict()
    with peak_cpu_bytes() as peak:
        layer.load_state_dict(stored)
    assert peak.bytes < layer.weight.nbytes / 8
    assert torch.equal(layer.weight, stored["weight"].dequantize())


def test_the_constructor_points_to_to_nf4():
    with pytest.raises(TypeError, match="to_nf4"):
        NF4Tensor(torch.ones(64))
