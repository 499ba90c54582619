"""What each op does with a deferred operand, and which ops may start a deferred result.

An op that has a row gets the rule that goes with the row's own. Any other is named here.
"""

from functools import cache
from typing import NamedTuple

from torch_tiled import table
from torch_tiled.table.rows import RANDOM


class Deferral(NamedTuple):
    rule: str  # A function of deferring/rules.
    about: str  # What the docs call these ops.
    row_rules: str = ""  # It serves the ops of every row that has one of these.
    ops: str = ""


_FACTORIES = "zeros ones full empty"
_LIKE = "zeros_like ones_like full_like empty_like"
_NEW = "new_zeros new_ones new_full new_empty"

DEFERRALS = [
    Deferral(
        "pointwise.each",
        "Pointwise",
        "pointwise.each pointwise.under_2_gib pointwise.log_sigmoid",
        "isinf masked_fill hardtanh _conj_physical",
    ),
    Deferral("pointwise.copy", "Pointwise", ops="_to_copy clone copy fill zero"),
    Deferral("factories.filled", "Factories", ops=f"{_FACTORIES} {_LIKE} {_NEW} new_empty_strided"),
    Deferral("factories.eye", "Factories", "moves.eye"),
    Deferral(
        "factories.draw",
        "Random",
        ops="""bernoulli cauchy exponential geometric log_normal normal random uniform rand_like
        randn_like""",
    ),
    Deferral("factories.dropout", "Random", ops="native_dropout"),
    Deferral("products.multiply", "Products", "products.multiply", "mv"),
    Deferral("products.linear", "Products", "products.linear products.linear_gradients"),
    Deferral(
        "slices.sampling_gradients",
        "Windows",
        ops="grid_sampler_2d_backward grid_sampler_3d_backward",
    ),
    Deferral("slices.labelled", "Slices", "slices.labelled"),
    Deferral("distances.whole", "Distances", "distances.cdist"),
    Deferral("distances.measure", "Distances", ops="distances"),
    Deferral("distances.gradient", "Distances", ops="distance_gradient"),
    Deferral("reductions.reduce", "Reductions", "reductions.reduce"),
    Deferral("reductions.reduce:logsumexp", "Reductions", ops="logsumexp"),
    Deferral("reductions.topk", "Reductions", "reductions.topk"),
    Deferral("selections.equal", "Selections", "reductions.equal", "allclose"),
    Deferral("selections.nonzero", "Selections", "counting.nonzero"),
    Deferral("selections.masked_select", "Selections", "counting.masked_select"),
    Deferral("selections.histc", "Selections", "histograms.histc"),
    Deferral("selections.ranked", "Selections", ops="kthvalue median nanmedian"),
    Deferral("selections.quantile", "Selections", "histograms.quantile"),
    Deferral("softmax.normalize", "Norms", "softmax.normalize", "_safe_softmax"),
    Deferral("softmax.gradient", "Norms", "softmax.gradient"),
    Deferral("softmax.attention", "Norms", "attention.attend"),
    Deferral(
        "norms.normalize",
        "Norms",
        "norms.layer_norm norms.group_norm norms.batch_norm",
        "_native_batch_norm_legit_no_training",
    ),
    Deferral(
        "norms.gradients",
        "Norms",
        "norms.layer_norm_gradients norms.group_norm_gradients norms.batch_norm_gradients",
    ),
    Deferral("losses.nll", "Losses", "losses.nll"),
    Deferral("losses.nll_gradient", "Losses", "losses.nll_gradient"),
    Deferral("indexing.read", "Indexing", "indexing.gather", "index embedding"),
    Deferral("indexing.write", "Indexing", "indexing.scatter", "index_put _index_put_impl"),
    Deferral("indexing.write_in_order", "Indexing", ops="masked_scatter put"),
    Deferral("indexing.embedding_gradient", "Indexing", "indexing.embedding_gradient"),
    Deferral(
        "slices.along_dim",
        "Slices",
        "slices.along_dim slices.scan",
        "mode cummax cummin logcumsumexp",
    ),
    Deferral("slices.matrices", "Slices", "slices.matrices"),
    Deferral("slices.search", "Slices", "counting.search counting.isin"),
    Deferral("windows.convolve", "Windows", "convolution.convolve"),
    Deferral("windows.convolution_gradients", "Windows", "convolution.gradients"),
    Deferral("windows.pool", "Windows", "pooling.pool"),
    Deferral("windows.pooling_gradient", "Windows", "pooling.gradient", "max_pool2d_backward"),
    Deferral(
        "windows.pooling_gradient",
        "Windows",
        ops="max_pool2d_with_indices_backward max_pool3d_with_indices_backward",
    ),
    Deferral("windows.resample", "Windows", "resampling.resample"),
    Deferral("moves.cat", "Moves", "moves.cat"),
    Deferral("moves.pad", "Moves", "moves.pad"),
    Deferral("moves.flip", "Moves", "moves.flip"),
    Deferral("moves.repeat", "Moves", "moves.repeat"),
    Deferral("moves.triangle", "Moves", "moves.triangle"),
    Deferral(
        "moves.through_view",
        "Moves",
        ops="""select_backward slice_backward diagonal_backward select_scatter slice_scatter
        diagonal_scatter""",
    ),
    Deferral(
        "moves.decomposed",
        "Made of the others",
        """losses.pointwise losses.pointwise_gradient moves.roll moves.shuffle_pixels
        pointwise.glu pointwise.glu_gradient pointwise.log_sigmoid_gradient reductions.trace
        norms.rms_norm""",
        """_euclidean_dist _unsafe_index addr alias_copy as_strided_copy
        binary_cross_entropy_with_logits channel_shuffle diag_embed diagonal_copy dist expand_copy
        linalg_cross mvlgamma narrow_copy native_dropout_backward permute_copy renorm rot90
        soft_margin_loss soft_margin_loss_backward squeeze_copy stack t_copy take transpose_copy
        unfold_copy unsqueeze_copy view_copy _prelu_kernel_backward _weight_norm_interface""",
    ),
]

# The elements of a result that may have more bytes than its operands. None is the row's formula.
_STARTS = {
    f"{_FACTORIES} {_NEW}": "numel(size)",
    f"{_LIKE} _to_copy clone": "numel(self)",
    "embedding": "numel(indices) * size(weight, -1)",
    "gather": "numel(index)",
    "distances": "0",  # The package's own op, which has no guard.
    "index": "broadcast(indices) * others(self, 0)",
    "select_backward slice_backward diagonal_backward": "numel(input_sizes)",
    """eye repeat cat nonzero index_select mm bmm addmm baddbmm linear cdist addr convolution
    constant_pad_nd grid_sampler_2d grid_sampler_3d""": None,
}


@cache
def deferral_of(overload: str) -> tuple[str, ...]:
    """The rule of an op, and the options that it takes. Empty if the op builds its operands."""
    name = table.base_name(overload)
    found = [each.rule.split(":") for each in DEFERRALS if name in each.ops.split()]
    for row_rule, *options in (each.split(":") for each in table.row_of(overload).rules.split()):
        found += [[each.rule, *options] for each in DEFERRALS if row_rule in each.row_rules.split()]
    return tuple(found[0]) if found else ()


@cache
def _starts_by_name() -> dict[str, str]:
    starts: dict[str, str] = {}
    for row in table.ROWS:
        is_pointwise = row.rules.startswith(("pointwise.each", "pointwise.under"))
        if is_pointwise and row not in RANDOM and row.result == "broadcast(operands)":
            starts |= dict.fromkeys(map(table.base_name, row.ops.split()), row.result)
        elif "resampling" in row.rules:
            starts |= dict.fromkeys(row.ops.split(), row.result)
    for names, result in _STARTS.items():
        starts |= {n: result or table.row_of(n).result for n in names.split()}
    return starts


def start_of(overload: str) -> str | None:
    """A formula that holds if a call's result may be deferred though no operand is."""
    name, _, variant = overload.partition(".")
    result = _starts_by_name().get(name)
    if result is None or variant.endswith(("out", "grad_input", "names")):
        return None
    itemsize = "(8 if is_given(dtype) or not is_given(first) else max(itemsize(operands), 4))"
    itemsize = "8" if name == "nonzero" else itemsize
    held = "bytes(operands) - bytes(self) * is_given(size)"  # `new_zeros` reads no operand.
    if name in ("addmm", "baddbmm"):
        held = "bytes(operands) - bytes(self) * (beta == 0)"
    least = f"max(defer_above, min({held}, max_bytes))"
    return f"({result}) * 16 > defer_above and ({result}) * {itemsize} > {least}"  # Quick to fail.
