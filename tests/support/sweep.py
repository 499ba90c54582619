"""Runs torch's own samples of an operator past a limit, and compares the results with the CPU's."""

import itertools
import traceback
import warnings
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_tiled
from tests.support import simulated_mps
from tests.support.opinfo import database

LAYOUTS = ("plain", "strided", "expanded", "channels last", "reversed")
FORMS = ("in place", "out=")  # These write to strided tensors, and have no gradients.
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool)

# Their values are not fixed. test_rules.py checks the distributions of the random ones.
_ANY_VALUES = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_
    bernoulli cauchy exponential geometric log_normal multinomial normal rand_like randint
    randint_like randn randn_like uniform nn.functional.alpha_dropout nn.functional.dropout
    nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d nn.functional.rrelu
    nn.functional.multi_head_attention_forward pca_lowrank svd_lowrank
"""
# An expanded input is full of ties, and torch does not say which of them these pick.
_ANY_OF_EQUALS = "topk median nanmedian masked.median"
# They need a whole slice at once, and may go to the host if that is past the limit.
_WHOLE_SLICES = """
    linalg. fft. unique sort argsort msort kthvalue median nanmedian quantile nanquantile mode stft
    istft cholesky lu qr svd pinverse logdet triangular_solve geqrf ormqr pca_lowrank matrix_exp
    masked.median randperm
"""
# Here the simulated device lays a result out as the CPU does, and the patch as a Mac does. Or else
# torch returns a transposed view (for several quantiles, or a permuted 1-D weight) or a slice of a
# longer tensor (lstsq), and ours is dense.
_OTHER_STRIDES = """
    logical_and logical_or logical_xor nn.functional.logsigmoid nn.functional.conv_transpose
    quantile nanquantile nn.functional.conv1d linalg.lstsq
"""


def name_of(info):
    return ".".join(filter(None, [info.name, info.variant_test_name]))


def needs_whole_slices(name):
    return name.startswith(tuple(_WHOLE_SLICES.split()))


@dataclass
class Outcome:
    runs: int = 0
    taken_over: set = field(default_factory=set)
    on_host: set = field(default_factory=set)
    failures: list = field(default_factory=list)


def operators():
    return {name_of(info): info for info in database()}


def sweep(info, *, pick=list):
    """`pick` chooses among the pairs of a sample and a layout or form."""
    outcome = Outcome()
    dtype = next((each for each in _DTYPES if each in info.dtypes), None)
    if dtype is None or info.name.startswith(("sparse", "to_sparse", "jiterator")):
        return outcome
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", dtype))
        if info.name == "logcumsumexp":  # Near 10000, float32 gives its gradient three digits.
            samples = [each.transform(_below_ten) for each in samples]
        forms = itertools.compress(FORMS, [info.inplace_variant, info.supports_out])
        for number, layout in pick([*itertools.product(range(len(samples)), [*LAYOUTS, *forms])]):
            _check(info, samples[number], layout, f"sample {number}, {layout}", outcome)
    return outcome


def _below_ten(value):
    return value.clamp(max=10) if isinstance(value, torch.Tensor) else value


def _can_expand(info, sample):
    """A matrix of equal rows is singular, and torch cannot write to an expanded statistic."""
    is_written = "batch_norm" in info.name or "instance_norm" in info.name
    is_matrix = needs_whole_slices(info.name) and getattr(sample.input, "ndim", 0) == 2
    return not (is_written or is_matrix or sample.kwargs.get("max_norm"))


def _check(info, sample, layout, label, outcome):
    if layout == "expanded" and not _can_expand(info, sample):
        return
    run = _write if layout in FORMS else _run
    try:
        expected, largest, _ = run(info, sample, layout, "cpu")
        # Some of the CPU's kernels are themselves wrong for such strides.
        _compare(info, sample, layout, run(info, sample, layout, "cpu, packed")[0], expected)
        stock, _, strides = run(info, sample, layout, "mps")
        expected = expected[: len(stock)]
    except Exception:  # Stock torch refuses it at any size, on the CPU or on a Mac.
        outcome.failures += [f"{label}: {each}" for each in simulated_mps.violations()]
        simulated_mps.forget_violations()
        return
    for limit in sorted({largest - 1, max(largest // 3, 1)} - {0, -1}):
        outcome.runs += 1
        torch_tiled.stats(reset=True)
        try:
            found, _, found_strides = run(info, sample, layout, "mps", limit)
            assert not simulated_mps.violations(), simulated_mps.violations()[0]
            _compare(info, sample, layout, found, expected)
            if not info.name.startswith(tuple(_OTHER_STRIDES.split())):
                assert found_strides == strides, f"strides {found_strides}, not {strides}"
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            outcome.failures.append(f"{label}, limit {limit}: {error!r} in {where.name}")
        simulated_mps.forget_violations()
        outcome.taken_over |= set(torch_tiled.stats())
        outcome.on_host |= {op for op, each in torch_tiled.stats().items() if each.calls_on_host}


def _compare(info, sample, layout, found, expected):
    is_free = info.name in _ANY_VALUES.split() or sample.kwargs.get("dropout_p")
    if layout == "expanded" and info.name in _ANY_OF_EQUALS.split():
        found, expected = found[:1], expected[:1]
    assert len(found) == len(expected)
    for mine, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(mine, theirs, equal_nan=True)
        elif is_free:
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        elif theirs.is_floating_point() or theirs.is_complex():
            finite = theirs[theirs.isfinite()].abs()
            atol = 1e-5 * max(finite.max().item() if finite.numel() else 0, 10)
            torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=atol, equal_nan=True)
        else:
            torch.testing.assert_close(mine, theirs, rtol=0, atol=0)


def _laid_out(tensor, layout, device):
    if device == "cpu, packed":
        return _laid_out(tensor, layout, "cpu").contiguous()
    tensor = tensor.detach()
    if layout == "strided":  # Every other element, from an offset.
        stored = torch.stack([torch.zeros_like(tensor), tensor], -1)
        return stored.to(device)[..., 1]
    if layout == "expanded" and tensor.dim() and tensor.is_floating_point():
        return tensor[:1].to(device, copy=True).expand(tensor.shape)
    if layout in ("channels last", "reversed") and tensor.dim() > 1:
        dims = [*range(tensor.dim())]
        order = dims[::-1] if layout == "reversed" else [0, *dims[2:], 1]
        stored = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
        return stored.to(device)
    return tensor.to(device, copy=True)


def _run(info, sample, layout, device, limit=2**31 - 1):
    """The results and gradients on the host, the largest size, and the results' strides."""

    def move(tensor):
        moved = _laid_out(tensor, layout, device)
        return moved.requires_grad_(info.supports_autograd and moved.is_floating_point())

    args = tree_map_only(torch.Tensor, move, (sample.input, *sample.args))
    kwargs = tree_map_only(torch.Tensor, lambda t: _laid_out(t, layout, device), sample.kwargs)
    kwargs = {**kwargs, **({"device": device[:3]} if "device" in kwargs else {})}
    inputs = [each for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
    seeds = torch.Generator().manual_seed(1)
    with simulated_mps.tiny(limit):
        try:
            result = info.op(*args, **kwargs)
        except RuntimeError as error:
            if "differentiable" not in str(error) and "requires_grad" not in str(error):
                raise
            others = tree_map_only(torch.Tensor, torch.Tensor.detach, args[1:])
            result = info.op(args[0], *others, **kwargs)
        results = tree_leaves([*result] if isinstance(result, tuple) else result)
        strides = [_strides(each) for each in results if isinstance(each, torch.Tensor)]
        ends = sample.output_process_fn_grad(result)
        ends = [
            each
            for each in tree_leaves([*ends] if isinstance(ends, tuple) else ends)
            if getattr(each, "requires_grad", 0)
        ]
        leaves = [each for each in inputs if each.requires_grad]
        if ends and leaves:
            grads = [torch.randn(e.shape, dtype=e.dtype, generator=seeds) for e in ends]
            grads = [_laid_out(g, layout, e.device) for g, e in zip(grads, ends, strict=True)]
            try:
                found = torch.autograd.grad(ends, leaves, grads, allow_unused=True)
                results += [each for each in found if each is not None]
            except NotImplementedError:
                pass  # If a Mac lacks the kernel only past the limit, the counts differ.
    return *_on_host(results, inputs), strides


def _write(info, sample, form, device, limit=2**31 - 1):
    def moved(values, layout="plain"):
        return tree_map_only(torch.Tensor, lambda t: _laid_out(t, layout, device), values)

    args, kwargs = moved((sample.args, sample.kwargs))
    kwargs |= {"device": device[:3]} if "device" in kwargs else {}
    if form == "in place":
        written = first = moved(sample.input, "strided")
    else:
        first, model = moved(sample.input), info.op(sample.input, *sample.args, **sample.kwargs)
        model = tuple(model) if isinstance(model, tuple) else model
        written = kwargs["out"] = moved(
            tree_map_only(torch.Tensor, torch.ones_like, model), "strided"
        )
    with simulated_mps.tiny(limit):
        (info.inplace_variant if form == "in place" else info.op)(first, *args, **kwargs)
    return *_on_host(tree_leaves(written), tree_leaves([first, args, kwargs])), None


def _on_host(results, inputs):
    sizes = [each.numel() for each in [*inputs, *results] if isinstance(each, torch.Tensor)]
    copies = tree_map_only(torch.Tensor, lambda t: t.detach().cpu().to_dense(), results)
    return copies, max(sizes, default=0)


def _strides(tensor):
    """Those that `view` asks about."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for length, step in pairs if length > 1 and tensor.numel()]
