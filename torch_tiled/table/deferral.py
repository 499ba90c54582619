"""What each op does with a deferred operand, and which ops may start a deferred result."""

from functools import cache

from torch_tiled import table
from torch_tiled.table.rows import RANDOM

_FACTORIES = "zeros ones full empty"
_LIKE = "zeros_like ones_like full_like empty_like"
_NEW = "new_zeros new_ones new_full new_empty"

# Under the headings of the docs: each function of deferring/rules, and what it serves. That is ops,
# and rules of the patch, which have a dot and stand for the ops of every row that has them.
DEFERRALS = {
    "Pointwise": {
        "pointwise.each": """pointwise.each pointwise.under_2_gib pointwise.log_sigmoid isinf
            masked_fill hardtanh _conj_physical""",
        "pointwise.copy": "_to_copy clone copy fill zero",
    },
    "Factories": {
        "factories.filled": f"{_FACTORIES} {_LIKE} {_NEW} new_empty_strided",
        "factories.eye": "moves.eye",
    },
    "Random": {
        "factories.draw": "bernoulli cauchy exponential geometric log_normal normal random uniform",
        "factories.draw_like": "rand_like randn_like",
        "factories.dropout": "native_dropout",
    },
    "Products": {
        "products.multiply": "products.multiply mv",
        "products.linear": "products.linear products.linear_gradients",
    },
    "Windows": {
        "windows.convolve": "convolution.convolve",
        "windows.convolution_gradients": "convolution.gradients",
        "windows.pool": "pooling.pool",
        "windows.pooling_gradient": """pooling.gradient max_pool2d_backward
            max_pool2d_with_indices_backward max_pool3d_with_indices_backward""",
        "windows.resample": "resampling.resample",
    },
    "Slices": {
        "slices.along_dim": "slices.along_dim slices.scan mode cummax cummin logcumsumexp",
        "slices.labelled": "slices.labelled",
        "slices.matrices": "slices.matrices cholesky_solve",
        "slices.search": "counting.search counting.isin",
        "slices.sampling_gradients": "grid_sampler_2d_backward grid_sampler_3d_backward",
        "slices.sample_for_cudnn": "cudnn_grid_sampler cudnn_grid_sampler_backward",
    },
    "Distances": {
        "distances.whole": "distances.cdist",
        "distances.measure": "distances",
        "distances.gradient": "distance_gradient",
    },
    "Reductions": {
        "reductions.reduce": "reductions.reduce",
        "reductions.reduce:logsumexp": "logsumexp",
        "reductions.topk": "reductions.topk",
    },
    "Selections": {
        "selections.equal": "reductions.equal allclose",
        "selections.nonzero": "counting.nonzero",
        "selections.masked_select": "counting.masked_select",
        "selections.histc": "histograms.histc",
        "selections.ranked": "kthvalue median nanmedian",
        "selections.quantile": "histograms.quantile",
    },
    "Norms": {
        "softmax.normalize": "softmax.normalize _safe_softmax",
        "softmax.gradient": "softmax.gradient",
        "softmax.attention": "attention.attend",
        "norms.normalize": "norms.normalize _native_batch_norm_legit_no_training",
        "norms.gradients": "norms.gradients",
    },
    "Losses": {"losses.nll": "losses.nll", "losses.nll_gradient": "losses.nll_gradient"},
    "Indexing": {
        "indexing.read": "indexing.gather index embedding",
        "indexing.write": "indexing.scatter index_put _index_put_impl",
        "indexing.write_in_order": "masked_scatter put",
        "indexing.embedding_gradient": "indexing.embedding_gradient",
    },
    "Moves": {
        "moves.cat": "moves.cat",
        "moves.pad": "moves.pad",
        "moves.flip": "moves.flip",
        "moves.repeat": "moves.repeat",
        "moves.triangle": "moves.triangle",
        "moves.through_view": """select_backward slice_backward diagonal_backward select_scatter
            slice_scatter diagonal_scatter""",
    },
    "Made of the others": {
        "moves.stack": "stack",
        "moves.decomposed": """losses.pointwise losses.pointwise_gradient moves.roll
            moves.shuffle_pixels pointwise.glu pointwise.glu_gradient pointwise.log_sigmoid_gradient
            reductions.trace norms.rms_norm _euclidean_dist _unsafe_index addr alias_copy
            as_strided_copy binary_cross_entropy_with_logits channel_shuffle diag_embed
            diagonal_copy dist expand_copy linalg_cross mvlgamma narrow_copy native_dropout_backward
            permute_copy renorm rot90 soft_margin_loss soft_margin_loss_backward squeeze_copy
            t_copy take transpose_copy unfold_copy unsqueeze_copy view_copy _prelu_kernel_backward
            _weight_norm_interface cudnn_batch_norm cudnn_batch_norm_backward
            _fused_rms_norm_backward""",
    },
}
RULES = {n: rule for kind in DEFERRALS.values() for rule, ns in kind.items() for n in ns.split()}

# The elements of a result that may have more bytes than its operands. None is the row's formula.
_STARTS = {
    f"{_FACTORIES} {_NEW}": "numel(size)",
    f"{_LIKE} _to_copy clone": "numel(self)",
    "embedding": "numel(indices) * size(weight, -1)",
    "stack": "total(tensors)",
    "gather": "numel(index)",
    "cudnn_grid_sampler": "size(self, 1) * others(grid, -1)",
    "distances": "0",  # The package's own op, which has no guard.
    "index": "broadcast(indices) * others(self, 0)",
    "select_backward slice_backward diagonal_backward": "numel(input_sizes)",
    """eye repeat cat nonzero index_select mm bmm addmm baddbmm linear cdist addr convolution
    constant_pad_nd grid_sampler_2d grid_sampler_3d""": None,
}


@cache
def deferral_of(overload: str) -> tuple[str, ...]:
    """The rule of an op, and the options that it takes. Empty if the op builds its operands."""
    for served in table.base_name(overload), *table.row_of(overload).rules.split():
        name, *options = served.split(":")
        if name in RULES:
            return *RULES[name].split(":"), *options
    return ()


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
