import contextlib
import io

import pytest
import torch

from tests.support.tiling import tiny
from torch_tiled.quant import FakeQuantize, calibrate

KINDS = [{}, {"symmetric": True}, {"axis": 1}, {"axis": -1, "symmetric": True}, {"bits": 16}]


def calibrated(x=None, **options):
    return calibrate(FakeQuantize(**options), [torch.randn(50, 4) if x is None else x])


@pytest.mark.parametrize("options", KINDS)
def test_the_full_range_is_kept_to_half_a_step(options, device):
    x = torch.randn(60, 4) * torch.tensor([1, 10, 0.1, 0])
    quantizer = FakeQuantize(method="minmax", **options).to(device)
    calibrate(quantizer, x.split(20), device=device)
    scale = quantizer.scale.detach().cpu()
    assert ((quantizer(x.to(device)).cpu() - x).abs() <= scale * 0.51).all()
    reach = x.abs().amax(0) if "axis" in options else x.abs().max()
    assert (scale <= reach / (quantizer.quant_max - quantizer.quant_min) * 2.02 + 1e-6).all()


def test_gradients_are_those_of_torch_ao():
    x, grad = torch.randn(2, 50, 4)
    quantizer = calibrated(x / 2, axis=1)
    grid = list(quantizer.parameters())
    stock = torch._fake_quantize_learnable_per_channel_affine(
        x, *grid, 1, 0, 255, (50 * 255) ** -0.5
    )
    torch.testing.assert_close(
        torch.autograd.grad(quantizer(x), grid, grad), torch.autograd.grad(stock, grid, grad)
    )


def test_what_is_learnt():
    def learnt(**options):
        return [name for name, _ in FakeQuantize(**options).named_parameters()]

    assert learnt() == ["scale", "zero_point"]
    assert learnt(symmetric=True) == ["scale"]
    assert learnt(learnable=False) == []


def test_a_scale_is_clamped_above_zero(device):
    quantizer, x = calibrated().to(device), torch.randn(9, 4).to(device)
    with torch.no_grad():
        quantizer.scale.fill_(-1)
    (quantizer(x) + quantizer(x)).sum().backward()
    assert quantizer.scale.item() > 0 and quantizer.scale.grad.item() != 0


def test_calibration_returns_the_input_and_starts_from_scratch():
    quantizer, x = calibrated(100 * torch.randn(50, 4)), torch.randn(50, 4)
    quantizer.start_calibration()
    assert quantizer(x) is x
    quantizer.finish_calibration()
    assert torch.equal(quantizer.scale, calibrated(x).scale)


def test_parameters_outlive_calibration_in_inference_mode():
    quantizer = FakeQuantize(axis=1)
    optimizer = torch.optim.SGD(quantizer.parameters(), lr=1e-3)
    with torch.inference_mode():
        calibrate(quantizer, [torch.randn(9, 4)])
    before = quantizer.scale.detach().clone()
    quantizer(torch.randn(9, 4)).sum().backward()
    optimizer.step()
    assert (quantizer.scale != before).all()


def test_it_can_be_switched_off():
    quantizer, x = FakeQuantize(), torch.randn(3)
    quantizer.enabled = False
    assert quantizer(x) is x


def test_casting_a_model_leaves_the_scale_alone():
    quantizer = calibrated(torch.randn(50, 4) * 1e-4)
    before = quantizer.scale.detach().clone()
    assert quantizer.half()(torch.ones(4).half()).dtype == torch.float16
    assert torch.equal(quantizer.scale, before)


@pytest.mark.parametrize("options", [*KINDS, {"axis": 1, "learnable": False}])
def test_state_dict_round_trip(options):
    trained, fresh, file = calibrated(**options), FakeQuantize(**options), io.BytesIO()
    torch.save(trained.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = torch.randn(9, 4)
    assert torch.equal(fresh(x), trained(x))


def test_format_1_loads():
    quantizer = FakeQuantize(4)
    stored = {"scale": [0.5], "zero_point": [2.0], "_extra_state": [1, 0, 15, 1]}
    quantizer.load_state_dict({key: torch.tensor(value) for key, value in stored.items()})
    assert quantizer(torch.tensor([-9, 0.7])).tolist() == [-1, 0.5]


@pytest.mark.parametrize(
    "header, message", [([2, 0, 255, 1], "Upgrade torch_tiled"), ([1, 0, 15, 1], "the same bits")]
)
def test_a_foreign_state_changes_nothing(header, message):
    quantizer = calibrated()
    before = quantizer.scale.item()
    stored = {
        "scale": torch.ones(1),
        "zero_point": torch.ones(1),
        "_extra_state": torch.tensor(header),
    }
    with pytest.raises(RuntimeError, match=message):
        quantizer.load_state_dict(stored)
    assert quantizer.scale.item() == before


@pytest.mark.parametrize("axis", [None, 1])
def test_quantizing_before_calibration(axis):
    for quantizer in (FakeQuantize(axis=axis), calibrated(torch.ones(0, 4), axis=axis)):
        with pytest.raises(RuntimeError, match="FakeQuantize: it is not calibrated"):
            quantizer(torch.ones(2, 4))


@pytest.mark.parametrize("axis", [None, 1])
def test_a_batch_of_nan_or_of_masks_changes_nothing(axis):
    quantizer = calibrated(axis=axis)
    before = quantizer.scale.detach().clone()
    with pytest.raises(RuntimeError, match="earlier state is kept"):
        calibrate(quantizer, [torch.full((2, 4), torch.nan)])
    with pytest.warns(UserWarning, match="mask values"):
        calibrate(quantizer, [torch.full((2, 4), -torch.inf)])
    assert torch.equal(quantizer.scale, before)


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo().min])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_mask_values_do_not_widen_the_grid(axis, mask, device):
    x = torch.randn(20, 30).tril()
    masked = x.masked_fill(x == 0, mask).to(device)
    with tiny(device, 2100 if axis is None else 100), pytest.warns(UserWarning, match="mask"):
        found = calibrated(masked, axis=axis, method="minmax")
    expected = calibrated(x, axis=axis, method="minmax")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"symmetric": True, "learnable": False}])
@pytest.mark.parametrize("key", ["scale", "zero_point", "_extra_state"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_half_loaded_state_is_not_calibrated(options, key, strict):
    state = calibrated(**options).state_dict()
    quantizers = [FakeQuantize(**options), *[calibrated(**options)] * (key != "_extra_state")]
    del state[key]
    for quantizer in quantizers:
        with pytest.raises(RuntimeError, match=key) if strict else contextlib.nullcontext():
            quantizer.load_state_dict(state, strict=strict)
        with pytest.raises(RuntimeError, match="it is not calibrated"):
            quantizer(torch.ones(2, 4))


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("key", ["scale", "zero_point"])
@pytest.mark.parametrize("value", [torch.ones(3), torch.ones(2, 2), 0.5])
def test_a_state_that_does_not_fit_is_not_calibrated(axis, key, value):
    quantizer = FakeQuantize(axis=axis)
    with pytest.raises(RuntimeError, match="loading state_dict"):
        quantizer.load_state_dict(calibrated(axis=axis).state_dict() | {key: value}, strict=False)
    assert not quantizer.is_calibrated


def test_loading_only_the_parameters_keeps_the_calibration():
    quantizer, other = calibrated(symmetric=True), calibrated(symmetric=True)
    quantizer.load_state_dict(dict(other.named_parameters()), strict=False)
    assert torch.equal(quantizer(torch.ones(4)), other(torch.ones(4)))


def test_a_wrong_channel_count():
    with pytest.raises(RuntimeError, match="has 5 channels along axis 1"):
        calibrated(axis=1)(torch.ones(2, 5))
    with pytest.raises(RuntimeError, match="earlier batches had 4"):
        calibrate(FakeQuantize(axis=1), [torch.ones(2, 4), torch.ones(2, 5)])


@pytest.mark.parametrize(
    "options", [{"bits": 1}, {"bits": 8.0}, {"method": "best"}, {"axis": 0, "method": "mse"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=r"bits|method"):
        FakeQuantize(**options)


@pytest.mark.parametrize("options", KINDS)
def test_one_made_in_inference_mode_calibrates_in_and_out_of_it(options):
    x = torch.randn(50, 4)
    with torch.inference_mode():
        quantizer = calibrated(x, **options)
        found = quantizer(x)
    assert torch.equal(found, calibrated(x, **options)(x))
    assert torch.equal(calibrate(quantizer, [2 * x]).scale, calibrated(2 * x, **options).scale)


@pytest.mark.parametrize("header", [torch.tensor([1, 0]), torch.tensor([1, 0, 255]), "1"])
def test_a_damaged_header_is_refused(header):
    quantizer = FakeQuantize()
    with pytest.raises(RuntimeError, match="damaged _extra_state"):
        quantizer.load_state_dict({**calibrated().state_dict(), "_extra_state": header})
    assert quantizer.scale == 1
