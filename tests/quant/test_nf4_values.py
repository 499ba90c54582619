"""Ops that have no NF4 kernel: reads act on the values, and writes quantize again or refuse."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.memory import peak_cpu_bytes
from tests.support.nf4 import UPDATE_WARNING, assert_same_bits, no_warnings
from torch_tiled.quant import NF4Linear, NF4Tensor, to_nf4

modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


@pytest.fixture(params=[False, True], ids=["plain", "double_quant"])
def weight(request):
    return to_nf4(torch.randn(70, 48), block_size=32, double_quant=request.param)


def requantized(values, like):
    return to_nf4(values, block_size=like.block_size, double_quant=like.double_quant)


READS = [
    lambda w: w + 1,
    lambda w: w * w,
    lambda w: w.sum(1),
    lambda w: w.max(0),
    lambda w: torch.linalg.norm(w, dim=1),
    lambda w: w.isfinite().all(),
    lambda w: w.to(torch.int32),
    lambda w: torch.cat([w, torch.ones(2, 48, device=w.device)]),
    lambda w: w[torch.tensor([3, 1])],
    lambda w: F.embedding(torch.tensor([3, 1], device=w.device), w),
    lambda w: F.pad(w, (1, 2)),
    lambda w: F.linear(w, torch.eye(48, device=w.device)),
    lambda w: torch.eye(70, device=w.device) @ w,
    lambda w: torch.ones_like(w),
    lambda w: torch.zeros_like(w, dtype=torch.bool),
    lambda w: w.new_zeros(5),
    lambda w: w.T.contiguous(),
    lambda w: torch.ones(w.shape, device=w.device).add_(w),
    lambda w: torch.ones(48, 70, device=w.device).copy_(w.T),
]
VIEWS = [
    lambda w: w.T,
    lambda w: w[3],
    lambda w: w[1:4],
    lambda w: w[5, 7],
    lambda w: w[:, 3:9],
    lambda w: w[::2].T[1:],
    lambda w: w[4:][1].expand(3, 48),
    lambda w: w.view(-1)[33:],
    lambda w: w.diagonal(),
    lambda w: w.chunk(4, dim=1)[2],
    lambda w: w.split(3)[1],
    lambda w: list(w)[-1],
    lambda w: w[:, :0],
]


@modes
def test_a_read_gives_what_the_values_would(weight, mode, device):
    weight = weight.to(device)
    values = weight.dequantize()
    for read in READS:
        with mode():
            found = read(weight)
        assert type(found) is type(read(values))
        torch.testing.assert_close(found, read(values), rtol=0, atol=0)


@modes
def test_a_view_has_the_values_and_refuses_writes(weight, mode, device):
    weight = weight.to(device)
    before, values = weight.clone(), weight.dequantize()
    for view in VIEWS:
        with mode():
            found = view(weight)
            assert not isinstance(found, NF4Tensor)
            assert torch.equal(found, view(values))
            for write in (torch.Tensor.zero_, lambda v: v.copy_(v + 1), lambda v: v.data.mul_(2)):
                with pytest.raises(NotImplementedError, match=r"strided view.*dequantize\(\)"):
                    write(found)
    assert_same_bits(weight, before)


def test_values_leave_torch_by_the_usual_ways(weight):
    values = weight.dequantize()
    assert torch.equal(weight.double(), values.double())
    for found, expected in ((weight, values), (weight.T, values.T)):
        assert found.tolist() == found.numpy().tolist() == expected.tolist()
    assert repr(weight[2]) == repr(values[2]) and f"{weight[2, 3]:.3f}" == f"{values[2, 3]:.3f}"
    for twin in (copy.deepcopy(weight.T), pickle.loads(pickle.dumps(weight.T))):
        assert type(twin) is torch.Tensor and torch.equal(twin, values.T)
    assert_same_bits(to_nf4(weight.T), to_nf4(values.T))


def test_what_would_reach_its_memory_is_refused(weight):
    for each in (weight, weight.T):
        with pytest.raises(NotImplementedError, match="apply_"):
            each.apply_(abs)
        with pytest.raises(NotImplementedError, match="DLPack"):
            torch.from_dlpack(each)


def test_a_view_follows_its_weight_and_decodes_only_its_own_part():
    weight, source = to_nf4(torch.zeros(512, 512)), torch.randn(512, 512)
    row = weight[7]
    weight.copy_(source)
    with peak_cpu_bytes() as peak:
        found = row.clone()
    assert torch.equal(found, to_nf4(source).dequantize()[7])
    assert peak.bytes < source.nbytes / 100


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_reach_the_other_operands(weight, backend):
    def work(x, w):
        return (x @ w.T).square().sum() + (x * w[1]).sum()

    x = torch.randn(3, 48, requires_grad=True)
    run = torch.compile(work, backend=backend, fullgraph=True) if backend else work
    found, expected = (
        torch.autograd.grad(f(x, w), x) for f, w in ((run, weight), (work, weight.dequantize()))
    )
    torch.testing.assert_close(found, expected)


def add_to_data(w, delta):
    w.data += delta


def assign_data(w, delta):
    w.data = w.data + delta


UPDATES = [
    lambda w, delta: w.add_(delta),
    lambda w, delta: w.view(-1).sub_(delta.view(-1)),
    lambda w, delta: torch.add(w, delta, out=w),
    lambda w, delta: torch._foreach_add_([w], [delta]),
    lambda w, delta: w.__setitem__(delta > 0.02, 0.5),
    lambda w, delta: w.copy_(w.dequantize() + delta),
    lambda w, delta: w.copy_((w.clone().dequantize() + delta).cpu()),
    lambda w, delta: w.copy_(torch.empty_like(delta).copy_(w) + delta),
    add_to_data,
    assign_data,
]


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("size", [0.01, 2])
def test_an_update_is_quantized_again_with_one_warning(weight, update, size, device):
    delta = (size * torch.randn(weight.shape)).to(device)
    layers = [nn.Parameter(weight.to(device, copy=True), requires_grad=False) for _ in range(2)]
    expected = weight.dequantize()
    update(expected, delta.cpu())
    with pytest.warns(UserWarning, match=UPDATE_WARNING) as caught:
        for each in layers:
            update(each, delta)
            assert_same_bits(each, requantized(expected, weight))
    assert len(caught) == 1


def test_an_update_to_a_few_late_values_warns_too():
    weight = to_nf4(torch.randn(200, 64))
    values = weight.dequantize()
    values[-1, -1] += 1e-3
    with pytest.warns(UserWarning, match=UPDATE_WARNING):
        weight.copy_(values)


def test_new_values_bring_no_warning(weight):
    original = torch.randn(weight.shape)
    with no_warnings():
        for _ in range(2):
            weight.dequantize()
            assert_same_bits(weight.copy_(original), requantized(original, weight))
        assert nn.init.normal_(weight, std=0.02) is weight
        assert weight.std().item() == pytest.approx(0.02, rel=0.1)
        assert weight.fill_(3).unique().tolist() == [3]
        assert not weight.zero_().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_storing_its_own_values_changes_no_bit(dtype, device):
    weight = to_nf4(torch.randn(300, 64), double_quant=True).to(device, dtype)
    before = weight.clone()
    with no_warnings():
        assert_same_bits(weight.copy_(weight.dequantize()), before)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda w: w.__setitem__(3, 1.0), NotImplementedError, "strided view"),
        (lambda w: w.t_(), NotImplementedError, "changes its shape"),
        (lambda w: w.resize_(5), NotImplementedError, "changes its shape"),
        (lambda w: w.view(torch.int32).zero_(), NotImplementedError, "another dtype"),
        (lambda w: w.div_(0), ValueError, "NaN or infinity"),
        (lambda w: w[:1].zero_(), RuntimeError, "shares scales"),
        (lambda w: setattr(w, "data", w.double()), TypeError, "float64"),
        (lambda w: w.storage(), TypeError, "packed_state_dict"),
    ],
)
@pytest.mark.filterwarnings(f"ignore:.*{UPDATE_WARNING}")
def test_a_refused_write_leaves_the_weight_whole(write, error, message):
    layer = NF4Linear(48, 70, block_size=32)
    weight, before = layer.weight, layer.weight.clone()
    with pytest.raises(error, match=message):
        write(weight)
    assert_same_bits(layer.weight, before)


def test_the_warning_as_an_error_comes_before_the_write(weight):
    before = weight.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for update in UPDATES:
            with pytest.raises(UserWarning, match=UPDATE_WARNING):
                update(weight, torch.randn(weight.shape) / 100)
    assert_same_bits(weight, before)
