"""Every op that torch describes gives stock's values and gradients on deferred operands.

`python -m tests.deferring.test_opinfo` prints the share of the ops that built nothing.
"""

import itertools
import sys
import traceback
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_tiled
from tests.deferring.comparing import deferring, materialized
from tests.support import opinfo
from torch_tiled import Deferred
from torch_tiled.deferring import tensor
from torch_tiled.deferring.graph import views
from torch_tiled.deferring.graph.node import Leaf
from torch_tiled.deferring.thresholds import Terms
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import tensors_in

# Anything over four floats is deferred, and a cell has 64.
TERMS = Terms(threshold=16, budget=4096, may_keep=False)
SAMPLES, MOST_ELEMENTS = 6, 20_000
# Their values are not fixed: they are random or uninitialized, or come from outside a view.
UNFIXED = """
    empty dropout rand bernoulli multinomial normal cauchy exponential geometric uniform rrelu
    fractional_max_pool as_strided resize lowrank attention item
"""
SIGNLESS = "eig", "eigh", "svd"  # The sign of an eigenvector is not fixed.
# Ties, and which of several indices wins.
UNORDERED = "topk", "sort", "argsort", "mode", "kthvalue", "median", "nanmedian"


def as_deferred(x):
    if x.layout != torch.strided or not x.numel() or not x.dim():
        return x
    with tensor.handling("sample", TERMS):
        order = layout.storage_order(x) if layout.is_dense(x) else None
        computed = views.Flipped(Leaf(x.detach().resolve_conj().clone()), [])
        return tensor.wrap(computed, order).requires_grad_(x.requires_grad)


def outcome(info, sample, convert):
    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map_only(torch.Tensor, lambda x: convert(fresh(x)), given)
    torch.manual_seed(0)
    results = [x for x in tree_leaves(info.op(*args, **kwargs)) if isinstance(x, torch.Tensor)]
    inputs = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    smooth = [x for x in results if x.requires_grad and x.layout == torch.strided]
    if smooth and inputs and info.name not in UNORDERED:
        torch.manual_seed(1)
        squares = info.name.endswith(SIGNLESS)
        total = sum(((x.abs() if squares else x) * weights(x)).real.sum() for x in smooth)
        results += filter(
            lambda x: x is not None, torch.autograd.grad(total, inputs, allow_unused=True)
        )
    return results


def weights(x):
    return torch.randn(x.shape).to(x.device)


def fresh(x):
    if x.layout != torch.strided:
        return x
    return x.detach().clone().requires_grad_(x.requires_grad)


def compare(info, found, expected):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    found = [x.materialize() if isinstance(x, Deferred) else x for x in found]
    if info.name.endswith(SIGNLESS) and found[0].is_cuda:  # There it depends on the batch.
        found, expected = ([x.abs() for x in each] for each in (found, expected))
    if not any(word in info.name for word in UNFIXED.split()):
        count = 1 if info.name in UNORDERED and info.name != "argsort" else len(found)
        torch.testing.assert_close(
            found[:count], expected[:count], equal_nan=True, rtol=1e-6, atol=1e-7
        )


def check(info, device):
    """Whether the op built nothing, or None if no sample had a large operand."""
    dtypes = info.supported_dtypes(device)
    dtype = next(
        (
            each
            for each in (torch.float64, torch.int64, torch.complex128, torch.float32)
            if each in dtypes
        ),
        None,
    )
    if dtype is None or "jiterator" in info.name:  # It calls no op.
        return None
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    torch.manual_seed(0)
    samples = [*itertools.islice(info.sample_inputs(device, dtype, requires_grad=has_gradient), 60)]
    samples = [
        each
        for each in samples
        if sum(x.numel() for x in tensors_in([each.input, *each.args])) < MOST_ELEMENTS
    ]
    builds = []
    for sample in samples[:: len(samples) // SAMPLES + 1]:
        try:
            expected = outcome(info, sample, lambda x: x)
        except (RuntimeError, NotImplementedError):
            continue
        torch_tiled.stats(reset=True)
        operands = []
        found = outcome(
            info, sample, lambda x, kept=operands: kept.append(as_deferred(x)) or kept[-1]
        )
        if any(isinstance(x, Deferred) and x.nbytes > TERMS.threshold for x in operands):
            builds.append(bool(materialized()))
        compare(info, found, expected)
        # Plain operands: no kernel may get a deferred result from an op that it calls.
        with deferring(2048):
            found = outcome(info, sample, lambda x: x)
        compare(info, found, expected)
    return not any(builds) if builds else None


def sweep(infos, device="cpu", report=lambda name, verdict: None):
    verdicts = {}
    for info in infos:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                verdicts[name] = check(info, device)
        except Exception as error:
            verdicts[name] = f"{type(error).__name__}: {error}"
            verdicts[name] += "".join(traceback.format_tb(error.__traceback__)[-3:])
        report(name, verdicts[name])
    return verdicts


@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "all"])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_every_op_on_deferred_operands(step, device):
    verdicts = sweep(opinfo.database()[::step], device)
    assert {name: each for name, each in verdicts.items() if isinstance(each, str)} == {}
    tried = [each for each in verdicts.values() if each is not None]
    assert sum(tried) >= 2 / 3 * len(tried)


if __name__ == "__main__":
    chosen = [each for each in opinfo.database() if each.name in sys.argv or len(sys.argv) < 2]
    found = [*sweep(chosen, report=lambda name, verdict: print(name, verdict, flush=True)).values()]
    print(f"{found.count(True)} of {len(found) - found.count(None)} ops built nothing.")
