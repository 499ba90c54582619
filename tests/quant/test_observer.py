import copy
import gc
import io
import json
import math
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization as ao

import torch_tiled
from tests.support.tiling import expect_tiling, tiny
from torch_tiled.quant import HistogramObserver

METHODS = ["minmax", "percentile", "mse", "entropy"]
SYMMETRIC = {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}


def observing(*batches, **options):
    observer = HistogramObserver(**options)
    for batch in batches:
        observer(batch)
    return observer


def state_of(observer):
    return {key: value.tolist() for key, value in observer.state_dict().items()}


def squared_error(x, observer, span=None):
    ends = torch.tensor(span or observer.choose_range())
    scale, zero_point = observer._calculate_qparams(*ends)
    limits = observer.quant_min, observer.quant_max
    quantized = torch.fake_quantize_per_tensor_affine(x, scale.item(), zero_point.item(), *limits)
    return (quantized - x).square().mean().item()


def laplace(count):
    return torch.distributions.Laplace(0.0, 1.0).sample((count,))


values = st.floats(-(2.0**100), 2.0**100, width=32).filter(lambda v: v == 0 or abs(v) > 1e-9)


@settings(max_examples=60)
@given(st.lists(st.lists(values, max_size=5), min_size=2, max_size=4), st.sampled_from([4, 7, 64]))
def test_counts_are_exact_however_the_values_arrive(lists, bins):
    batches = [torch.tensor(each) for each in lists]
    whole = observing(torch.cat(batches), bins=bins)
    numbers = torch.bucketize(torch.cat(batches).double(), whole.bin_edges, right=True) - 1
    assert torch.equal(whole.histogram, numbers.bincount(minlength=bins))
    assert state_of(observing(*batches, bins=bins)) == state_of(whole)
    merged = observing(*batches[1:], bins=bins).merge(observing(batches[0], bins=bins))
    assert state_of(merged) == state_of(whole)
    observing().load_state_dict(whole.state_dict())


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int32])
def test_other_dtypes_count_as_their_float32(dtype, backend):
    x = (torch.randn(20, 50, dtype=torch.float64) * 100).to(dtype).T[1:]
    with torch_tiled.config(backend=backend):
        assert state_of(observing(x)) == state_of(observing(x.float()))


def test_it_tiles_on_the_device_wherever_its_state_is(mps):
    x = torch.randn(30, 40)
    for observer in (HistogramObserver(32), HistogramObserver(32).to(mps)):
        on_device = x.to(mps)
        with tiny(mps, 100), expect_tiling("HistogramObserver"):
            assert observer(on_device) is on_device
        assert state_of(observer) == state_of(observing(x, bins=32))
        assert observer.calculate_qparams()[0].device == observer.histogram.device


def test_it_keeps_no_graph():
    x = torch.randn(9, requires_grad=True).exp()
    observer, alive = observing(x), weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None and not any(buffer.requires_grad for buffer in observer.buffers())


@pytest.mark.parametrize("options", [{}, SYMMETRIC, {"quant_min": 0, "quant_max": 15}])
@pytest.mark.parametrize("values", [[-1.5, 0.2, 7.0], [3.0, 3.0], [0.0], [-2.0, -1.0]])
def test_minmax_and_constants_give_torchs_parameters(values, options):
    x, theirs = torch.tensor(values), ao.MinMaxObserver(**options)
    theirs(x)
    for method in METHODS if len(set(values)) == 1 else ["minmax"]:
        ours = observing(torch.empty(0), x, method=method, **options)
        torch.testing.assert_close(ours.calculate_qparams(), theirs.calculate_qparams())


@pytest.mark.filterwarnings("ignore:.*reduce_range")
@pytest.mark.parametrize("qscheme", [torch.per_tensor_affine, torch.per_tensor_symmetric])
@pytest.mark.parametrize("name", ["quint8", "qint8", "quint4x2", "uint8", "int16", "uint16"])
def test_levels_follow_torchs_conventions(name, qscheme):
    x = torch.tensor([-1.3, 0.2, 7.1])
    for levels in ({}, {"quant_min": 0, "quant_max": 100}, {"quant_min": -7, "quant_max": 7}):
        for reduce_range in (False, True):
            options = {"dtype": getattr(torch, name), "qscheme": qscheme, **levels}
            if reduce_range and (name, qscheme) == ("quint8", torch.per_tensor_symmetric):
                continue  # Torch's observer refuses it.
            theirs = ao.MinMaxObserver(reduce_range=reduce_range, **options)
            theirs(x)
            ours = observing(x, method="minmax", reduce_range=reduce_range, **options)
            assert (ours.quant_min, ours.quant_max) == (theirs.quant_min, theirs.quant_max)
            torch.testing.assert_close(
                ours.calculate_qparams(), theirs.calculate_qparams(), rtol=0, atol=0
            )


@pytest.mark.parametrize("percentile", [90, 99.9, 100])
def test_percentile_is_right_to_a_bin(percentile):
    x, share = laplace(50_000) + 1, percentile / 100
    observer = observing(x, method="percentile", percentile=percentile)
    width = observer.bin_edges.diff()[0].item()
    expected = x.quantile(1 - share).item(), x.quantile(share).item()
    assert observer.choose_range() == pytest.approx(expected, abs=2 * width)
    symmetric = observing(x, method="percentile", percentile=percentile, **SYMMETRIC)
    assert symmetric.choose_range()[1] == pytest.approx(x.abs().quantile(share), abs=2 * width)


@pytest.mark.parametrize("options", [{}, SYMMETRIC])
@pytest.mark.parametrize("shape", [lambda x: x, torch.relu, lambda x: x.clamp(min=-1) ** 3])
def test_mse_is_as_good_as_a_search_on_the_values(shape, options):
    x = shape(laplace(20_000))
    limits = {"quant_min": -8, "quant_max": 7} if options else {"quant_min": 0, "quant_max": 15}
    observer = observing(x, method="mse", **options, **limits)
    least, most = observer.choose_range("minmax")
    spans = [(least * a / 12, most * b / 12) for a in range(1, 13) for b in range(1, 13)]
    best = min(squared_error(x, observer, span) for span in spans)
    assert squared_error(x, observer) <= 1.01 * best


@pytest.mark.parametrize("options", [{}, SYMMETRIC])
@pytest.mark.parametrize("shape", [lambda x: x, torch.relu])
def test_entropy_drops_outliers_and_keeps_the_bulk(shape, options):
    x = shape(torch.cat([torch.randn(200_000), torch.tensor([-30.0, 40.0])]))
    # With fewer bins, 255 steps of one bin each would already span 16.
    low, high = observing(x, bins=8192, method="entropy", **options).choose_range()
    assert 3 < high < 8 and (-8 < low < -3 or low == x.min() == 0)
    even = shape(torch.rand(200_000) * 2 - 1)
    assert observing(even, method="entropy", **options).choose_range()[1] > 0.98


@pytest.mark.parametrize("options", [{}, SYMMETRIC])
@pytest.mark.parametrize("values", [[-3.0, 0.01, 3.4], [-3e38, 1.0, 3.4e38], [0.0, 2.5, 6.0]])
def test_entropy_clips_nothing_that_quantization_tells_apart(values, options):
    observer = observing(torch.tensor(values), method="entropy", **options)
    assert observer.choose_range() == observer.choose_range("minmax")


def test_nan_is_reported_and_changes_nothing(device):
    observer = observing(torch.randn(99))
    before = state_of(observer)
    with pytest.raises(RuntimeError, match="got NaN"):
        observer(torch.tensor([500.0, -math.inf, math.nan]).to(device))
    assert state_of(observer) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_mask_values_are_left_out_with_one_warning(dtype, device):
    wide, largest = torch.tensor([-1e5, 1e5]), torch.finfo(dtype).max
    masks = [-math.inf, math.inf, -largest, largest]
    batches = [torch.tensor([-1, 2, mask], dtype=dtype).to(device) for mask in masks]
    with pytest.warns(UserWarning, match="mask values") as caught:
        assert {observing(batch).choose_range("minmax") for batch in batches} == {(-1, 2)}
        observer = observing(wide, batches[2], batches[0][2], batches[3][2:])
    assert len(caught) == 1
    assert state_of(observer) == state_of(observing(wide, torch.tensor([-1.0, 2.0])))


@pytest.mark.filterwarnings("ignore:.*mask values")
def test_masked_scores_are_tiled(device):
    scores, is_masked = torch.randn(30, 40), torch.ones(30, 40).triu(1).bool()
    masked = scores.masked_fill(is_masked, -math.inf).T.to(device)
    with tiny(device, 100), expect_tiling("HistogramObserver"):
        observer = observing(masked, bins=32)
    assert state_of(observer) == state_of(observing(scores[~is_masked], bins=32))
    beyond_float32 = torch.tensor([-1e300, 3], dtype=torch.float64)
    assert observing(beyond_float32).choose_range() == (3, 3)


def test_an_observer_without_values_has_no_range():
    used = observing(torch.randn(9))
    used.reset_min_max_vals()
    for observer in (used, observing(torch.empty(0, 3))):
        with pytest.raises(RuntimeError, match=r"seen no values.*calibrate"):
            observer.calculate_qparams()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: HistogramObserver(0), ValueError, "bins must be"),
        (lambda: HistogramObserver(method="kl"), ValueError, "'kl'.*entropy"),
        (lambda: HistogramObserver(percentile=0.999), ValueError, "from 50 to 100"),
        (lambda: HistogramObserver(qscheme=torch.per_channel_affine), NotImplementedError, "per-t"),
        (lambda: HistogramObserver(dtype=torch.float32), ValueError, "dtype must be"),
        (lambda: HistogramObserver(quant_min=1, quant_max=9), ValueError, "0 among the levels"),
        (lambda: HistogramObserver(8, torch.int8, quant_min=0, quant_max=256), ValueError, "hold"),
        (lambda: observing([1.0]), TypeError, "must be a Tensor"),
        (lambda: observing(torch.ones(1).cfloat()), TypeError, "real numbers"),
        (lambda: observing().merge(observing(bins=8)), ValueError, "8 bins into 2048"),
        (lambda: observing().merge(ao.HistogramObserver()), TypeError, "its own kind"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=f"^HistogramObserver: .*{message}"):
        call()


def test_state_survives_saving_copying_and_casting():
    first, later = torch.randn(99), torch.randn(99) * 9
    observer, file = observing(first, bins=64, eps=1e-3), io.BytesIO()
    torch.save(dict(observer.state_dict()), file)
    file.seek(0)
    loaded = HistogramObserver()
    loaded.load_state_dict(torch.load(file, weights_only=True))
    expected = state_of(observing(first, later, bins=64, eps=1e-3))
    for each in (loaded, copy.deepcopy(observer), observer.half()):
        each(later)
        assert state_of(each) == expected


def stored(version):
    text = (Path(__file__).parent / "stored" / f"observer_{version}.json").read_text()
    return {key: torch.tensor(value) for key, value in json.loads(text).items()}


@pytest.mark.parametrize("version", range(1, int(HistogramObserver().format_version) + 1))
def test_every_stored_format_still_loads(version):
    """Each file is the state of 8 bins after the first batch. Never edit one."""
    batches = torch.tensor([-1.25, 0, 0, 0.3, 0.75, 2.25]), torch.tensor([5.0])
    observer = HistogramObserver()
    observer.load_state_dict(stored(version))
    assert observer.choose_range("minmax") == (-1.25, 2.25)
    observer(batches[1])
    assert state_of(observer) == state_of(observing(*batches, bins=8))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2, "histogram": None}, "in format 2.*Upgrade"),
        ({"format_version": None}, "another kind of observer"),
        ({"format_version": 0}, "damaged: there is no format 0"),
        ({"first_bin": None}, "damaged: first_bin is missing"),
        ({"histogram": [1.0] * 8}, "damaged: histogram must be a 1-D tensor of torch.int64"),
        ({"histogram": [1, 2]}, "damaged: it needs 4 or more"),
        ({"histogram": [-1] * 8}, "damaged: .*negative"),
        ({"histogram": [0] * 8}, "damaged: .*do not suit"),
        ({"bin_exponent": 5000}, "damaged: .*do not suit"),
        ({"max_val": math.nan}, "damaged: .*to nan"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_whole(changes, message):
    model = nn.ModuleDict({"seen": observing(torch.randn(9))})
    before = state_of(model)
    state = {
        f"seen.{k}": torch.as_tensor(v) for k, v in (stored(1) | changes).items() if v is not None
    }
    with pytest.raises(RuntimeError, match=f"HistogramObserver 'seen': .*{message}"):
        model.load_state_dict(state, strict=False)
    assert state_of(model) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_torch_ao_quantizes_a_model_with_it():
    model = ao.QuantWrapper(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))).eval()
    x = torch.randn(256, 8)
    activation = HistogramObserver.with_args(quant_min=0, quant_max=127)
    model.qconfig = ao.QConfig(activation=activation, weight=ao.default_weight_observer)
    quantized = ao.convert(torch_tiled.quant.calibrate(ao.prepare(model), x.split(64)))
    assert 0 < (quantized(x) - model(x)).abs().mean() < 0.01

    assert isinstance(HistogramObserver(), ao.UniformQuantizationObserverBase)
    fake = ao.FakeQuantize(HistogramObserver, quant_min=0, quant_max=255, method="minmax")
    assert 0 < (fake(x) - x).abs().max() <= fake.scale * 0.501


def test_it_observes_inside_a_compiled_model():
    model, x = nn.Sequential(nn.ReLU(), HistogramObserver()), torch.randn(50)
    assert torch.equal(torch.compile(model, backend="eager")(x), x.relu())
    assert state_of(model[1]) == state_of(observing(x.relu()))


def test_the_plot_shows_the_counts_and_each_range():
    from matplotlib.figure import Figure

    observer = observing(laplace(5000), bins=128, method="percentile", percentile=99)
    ax = observer.plot("minmax", "percentile", ax=Figure().subplots())
    assert ax.patches[0].get_data().values.sum() == 5000
    ends = [line.get_xdata()[0] for line in ax.lines]
    assert ends == [*observer.choose_range("minmax"), *observer.choose_range()]
