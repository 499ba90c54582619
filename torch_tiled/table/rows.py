"""Each op that has a kernel on MPS: when it is unsafe, how we know, and what to do instead.

The evidence was read from the macOS wheels of torch 2.10 to 2.16 and from reports of users. An op
whose ceiling nobody has established counts as unsafe: needless tiles cost time, but missing ones
give wrong numbers. So one that left MPSGraph in 2.15 or 2.16, whose Metal kernels are known only
by name, is a "kernel" and not "safe". To guard one more op, add its name to a row.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch_tiled.table import faults as f
from torch_tiled.table import sizes as s
from torch_tiled.table.entries import EVERY_DEVICE, Fault, Row
from torch_tiled.table.faults import HOST_CODE, KERNELS, SOURCE

UNTESTED = "no ceiling is known"
_POOLING, _MASKS = "pytorch#197407", "pytorch#188816"
_MEASURED = "measured on Macs, in jniimi/mps-silent-failures"


def _pointwise(ops: str, launches: str, evidence: str = HOST_CODE, **others: Any) -> Row:
    row = Row(ops, launches, "pointwise.each", evidence, s.BROADCAST, "itemsize(operands)")
    return row._replace(**others)


def _reduction(ops: str, launches: str, rule: str, **others: Any) -> Row:
    row = Row(ops, launches, f"reductions.reduce:{rule}", "pytorch#194082", result="0")
    return row._replace(**others)


def _safe(ops: str, rules: str = "", evidence: str = SOURCE, *faults: Fault, **others: Any) -> Row:
    """Ops that every version of torch runs at any size, apart from these faults."""
    return Row(ops, "safe", rules, evidence, faults=faults, **others)


def _convolution(ops: str, rule: str, result: str, length: str) -> Row:
    faults = [f.LONG_CONVOLUTION.of(length=length)]
    return Row(ops, "graph", f"convolution.{rule}", HOST_CODE, result, faults=faults)


def _pooling(ops: str, rule: str, **others: Any) -> Row:
    return Row(ops, "graph, 2.16 kernel", f"slices.planes pooling.{rule}", _POOLING, **others)


def _resampling(ops: str, launches: str, *fields: Any, **others: Any) -> Row:
    return Row(ops, launches, "slices.planes resampling.resample", *fields, **others)


def _padding(ops: str, launches: str, *faults: Fault) -> Row:
    both = f"{ops} {_gradients(ops)}"
    return _resampling(both, launches, HOST_CODE, s.padded("padding"), faults=faults, names="pad")


def _product_faults(faults: Sequence[Fault], *blanks: str) -> list[Fault]:
    terms = dict(zip(("a", "b", "rows", "inner", "columns"), blanks, strict=True))
    return [each.of(**terms) for each in (f.MAX_INNER, f.LONG_INNER, f.COMPLEX_INNER, *faults)]


def _product(ops: str, a: str, b: str, *faults: Fault, **others: Any) -> Row:
    """`a` by `b`, where either may be a vector or a batch of matrices."""
    rows, columns = f"(size({a}, -2) or 1)", f"(size({b}, -1) if ndim({b}) > 1 else 1)"
    found = _product_faults(faults, a, b, rows, f"size({a}, -1)", columns)
    result = f"others({a}, -1) * {columns}"
    row = Row(ops, "graph", "products.multiply", "pytorch#197636", result, faults=found)
    return row._replace(devices=EVERY_DEVICE, **others)


def _linear(ops: str, rules: str, result: str, *products: tuple[str, ...]) -> Row:
    faults = [each for terms in products for each in _product_faults([f.EXPANDED_FACTOR], *terms)]
    return Row(ops, "graph", rules, "pytorch#197636", result, faults=faults)


def _fake_quant(ops: str, rule: str, *faults: Fault) -> Row:
    overloads = " ".join(f"{op}.default" for op in ops.split())
    row = Row(overloads, "graph", f"fake_quant.{rule}", HOST_CODE, faults=[f.NO_KERNEL, *faults])
    return row._replace(names="fake_quantize", devices=EVERY_DEVICE)


def _whole(ops: str, rule: str, evidence: str, result: str, *faults: Fault, **others: Any) -> Row:
    """Composite ops that one of ours replaces, on every device."""
    row = Row(ops, "graph", rule, evidence, result, faults=faults, is_composite=True)
    return row._replace(devices=EVERY_DEVICE, **others)


def _gradients(ops: str) -> str:
    return " ".join(f"{op}_backward" for op in ops.split())


def _kernel_in_2_16(ops: str, rules: str, *fields: Any, **others: Any) -> Row:
    """Ops that ran on MPSGraph until torch 2.16, as the wheels' host code shows."""
    return Row(ops, "graph, 2.16 kernel", rules, HOST_CODE, *fields, **others)


# What the rows of a family have in common.
_under_2_gib = partial(_pointwise, rules="pointwise.under_2_gib")
_random = partial(_pointwise, evidence=KERNELS)
_nll = partial(Row, names="nll_loss")
_fft = partial(Row, launches="graph", rules="slices.along_dim", evidence=HOST_CODE, names="fft")
_linalg = partial(Row, launches="graph", rules="slices.matrices", evidence=UNTESTED)
_grid_sampler = partial(Row, evidence="pytorch#182863", result="size(input, 1) * others(grid, -1)")
_upsampling = partial(_resampling, evidence=KERNELS, result=s.RESIZED, names="upsample")
_upsampling_gradient = partial(_upsampling, evidence=HOST_CODE, result="numel(input_size)")
_safe_composite = partial(_safe, is_composite=True)
_bag = partial(Row, launches="kernel", rules="", evidence=KERNELS, names="embedding_bag")
_softmax = partial(Row, evidence=HOST_CODE, itemsize="4", devices=EVERY_DEVICE)  # It widens halves.
_by_vector = partial(_product, launches="graph, 2.16 kernel")
_on_host = partial(Row, rules="", evidence=UNTESTED)
_histogram = partial(_on_host, launches="graph", evidence="pytorch#192164", names="histogram")

_RANDOM_FILLS = (
    "bernoulli_.float cauchy exponential geometric log_normal normal_.default random uniform"
)
_OPTIMIZERS = "_fused_adam _fused_adamw _fused_sgd _amp_foreach_non_finite_check_and_unscale"
_UNIQUE = "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive"
_BAGS = "embedding_bag.default embedding_bag.padding_idx"
_SOFTMAX_GRADIENTS = "_softmax_backward_data _log_softmax_backward_data"
_LOSSES = "mse_loss huber_loss smooth_l1_loss binary_cross_entropy"
_NEAREST = (
    "upsample_nearest1d upsample_nearest2d _upsample_nearest_exact1d _upsample_nearest_exact2d"
)
_LINEAR = "upsample_linear1d upsample_bilinear2d"
_OTHER_UPSAMPLING = """upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d
    upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
_AVERAGES_3D = "_adaptive_avg_pool3d adaptive_avg_pool3d"
_QUANTILES = """quantile.default quantile.scalar quantile.out quantile.scalar_out
    nanquantile.default nanquantile.scalar nanquantile.out nanquantile.scalar_out"""
_GROUPED_PRODUCTS = "_grouped_mm _scaled_grouped_mm_v2 _scaled_mm_v2"
_CDIST_FAULTS = f.HALF_DISTANCES, f.DIFFERENCES, f.NO_DISTANCE_GRADIENT
_SAMPLES, _OUTPUTS, _INPUTS = "others(first, -1)", "others(weight, -1)", "size(weight, -1)"
_LEARNABLE = (
    "_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine"
)

RANDOM = [
    # A graph draws in float32.
    Row(_RANDOM_FILLS, "graph, 2.13 safe", "pointwise.fill", HOST_CODE, itemsize="4"),
    _random("bernoulli normal", "graph, 2.13 kernel", itemsize="4"),
    _random("native_dropout native_dropout_backward", "graph, 2.13 kernel"),
    _random("_standard_gamma _standard_gamma_grad _dirichlet_grad binomial poisson", "kernel"),
    Row("_sample_dirichlet", "kernel", "slices.along_dim", KERNELS),
    Row("multinomial", "graph", "slices.along_dim", HOST_CODE, s.DRAWS),
    Row("randperm", "graph, 2.13 kernel", "", HOST_CODE, "n"),
]

ROWS = [
    # ---- Pointwise ops
    _pointwise(
        """abs acos add angle asin atan bitwise_not clamp_max clamp_min complex copysign cos cosh
        div elu elu_backward erf erfc erfinv exp exp2 expm1 floor_divide fmax fmin fmod gcd
        hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish
        hardswish_backward hardtanh hypot i0 igamma igammac lcm leaky_relu leaky_relu_backward log
        log10 log1p log2 logaddexp logaddexp2 mul neg nextafter polar remainder round rsqrt rsub
        sigmoid sin sinc sinh softshrink softshrink_backward sqrt sub tan tanh special_bessel_j0
        special_bessel_j1 special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t
        special_chebyshev_polynomial_u special_chebyshev_polynomial_w special_entr special_erfcx
        special_hermite_polynomial_h special_hermite_polynomial_he special_i0e special_i1
        special_i1e special_modified_bessel_i0 special_modified_bessel_i1
        special_modified_bessel_k0 special_modified_bessel_k1 special_scaled_modified_bessel_k0
        special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
        special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v
        special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py
        special_zeta""",
        "safe",
    ),
    _under_2_gib("clamp", "safe", faults=[f.TWO_BOUNDS]),
    _under_2_gib("lerp", "graph, 2.12 kernel, 2.15 safe", faults=[f.TENSOR_WEIGHT]),
    _pointwise(
        "atan2 reciprocal pow.Tensor_Scalar pow_.Scalar pow.Tensor_Scalar_out", "graph, 2.11 safe"
    ),
    _pointwise(
        "maximum minimum relu silu silu_backward xlogy lerp.Scalar lerp_.Scalar lerp.Scalar_out",
        "graph, 2.12 safe",
    ),
    _pointwise("digamma lgamma polygamma", "kernel, 2.12 safe"),
    _pointwise("eq ge gelu gelu_backward gt isnan le lt ne", "graph, 2.13 safe"),
    _pointwise(
        """bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor __lshift__
        __rshift__ __ilshift__ __irshift__""",
        "kernel, 2.13 safe",
    ),
    _pointwise("logical_not mish mish_backward nan_to_num sigmoid_backward", "graph, 2.14 safe"),
    _pointwise("acosh asinh atanh ceil conj_physical floor isneginf isposinf trunc where", "graph"),
    _pointwise(
        """addcdiv addcmul logical_and logical_or logical_xor logit_backward pow softplus
        softplus_backward tanh_backward""",
        "graph, 2.15 kernel",
    ),
    _pointwise(
        "frac hardtanh_backward logit sgn sign signbit threshold threshold_backward",
        "graph, 2.16 kernel",
    ),
    _pointwise("frexp heaviside special_laguerre_polynomial_l", "graph, 2.15 kernel", UNTESTED),
    _pointwise("special_airy_ai special_legendre_polynomial_p", "graph", UNTESTED),
    _pointwise("_prelu_kernel _prelu_kernel_backward", "graph, 2.16 kernel", names="prelu"),
    _pointwise("special_chebyshev_polynomial_v", "safe, 2.13 kernel, 2.14 safe"),
    _pointwise("masked_fill", "kernel", KERNELS),
    _pointwise("log_sigmoid_forward", "graph, 2.14 safe", rules="pointwise.log_sigmoid"),
    _pointwise("log_sigmoid_backward", "graph, 2.14 safe", rules="pointwise.log_sigmoid_gradient"),
    Row("glu", "graph, 2.14 kernel", "pointwise.glu", HOST_CODE),
    Row("glu_backward", "graph, 2.14 kernel", "pointwise.glu_gradient", HOST_CODE),
    Row("fill", "graph, 2.12 safe", "pointwise.fill", "pytorch#161265"),
    _safe("zero", "pointwise.fill", HOST_CODE, f.STRIDED_ZEROS),
    Row(_OPTIMIZERS, "kernel", "pointwise.each_parameter", KERNELS),
    *RANDOM,
    # ---- Reductions and losses
    _reduction("sum mean", "graph, 2.13 kernel", "add_up", devices=EVERY_DEVICE),
    _reduction("nansum count_nonzero", "graph, 2.13 kernel", "add_up"),
    _reduction("prod", "graph, 2.15 kernel", "multiply"),
    _reduction("any all", "graph, 2.13 kernel", "logical"),
    _reduction("max min", "graph, 2.14 kernel", "extremes"),
    _reduction("amax argmax", "graph, 2.13 kernel", "extremes", names="max"),
    _reduction("amin argmin", "graph, 2.13 kernel", "extremes", names="min"),
    _reduction("aminmax", "graph, 2.13 kernel", "extremes"),
    _reduction("linalg_vector_norm norm", "graph, 2.13 kernel", "norm", names="norm"),
    _reduction("var std", "graph, 2.15 kernel", "spread", evidence=HOST_CODE),
    _reduction("var_mean std_mean", "graph, 2.16 kernel", "spread", evidence=HOST_CODE),
    Row("trace", "graph", "reductions.trace", HOST_CODE, "0"),
    Row("equal", "graph", "reductions.equal", HOST_CODE, "0"),
    _kernel_in_2_16(_LOSSES, "losses.pointwise", s.BROADCAST),
    _kernel_in_2_16(_gradients(_LOSSES), "losses.pointwise_gradient", s.BROADCAST),
    _nll("nll_loss_forward nll_loss2d_forward", "graph, 2.15 kernel", "losses.nll", _MEASURED),
    _nll(_gradients("nll_loss nll_loss2d"), "graph, 2.15 kernel", "losses.nll_gradient", HOST_CODE),
    # ---- Ops on whole slices
    Row("cumsum cumprod", "graph, 2.13 kernel", "slices.scan", KERNELS),
    Row("_logcumsumexp _cummax_helper _cummin_helper", "kernel", "slices.scan", KERNELS),
    Row("sort kthvalue", "graph, 2.13 kernel", "slices.along_dim", KERNELS, itemsize="8"),
    Row("median nanmedian", "graph, 2.14 kernel", "slices.along_dim", HOST_CODE),
    Row(
        "topk",
        "graph, 2.13 kernel",
        "reductions.topk slices.along_dim",
        KERNELS,
        result="0",
        faults=[f.SORTING_BUFFERS],
        devices=EVERY_DEVICE,
    ),
    # No graph from 2.16, but some lengths then end at 2**29, as a graph's result does.
    _fft("_fft_c2c _fft_r2c", itemsize="8"),
    _fft("_fft_c2r", result="others(self, size(dim, -1)) * last_dim_size"),
    Row("linalg_cross", "kernel", "slices.along_dim", HOST_CODE, s.BROADCAST),
    Row("renorm", "graph", "slices.across_dim slices.decomposed", HOST_CODE),
    _kernel_in_2_16("_weight_norm_interface", "slices.across_dim slices.decomposed"),
    _kernel_in_2_16("_weight_norm_interface_backward", "slices.across_dim"),
    _linalg(
        """_linalg_det _linalg_eigh _linalg_slogdet cholesky cholesky_inverse geqrf
        linalg_cholesky_ex linalg_householder_product linalg_inv_ex linalg_lu_factor_ex
        linalg_matrix_exp linalg_polar"""
    ),
    _linalg("linalg_eig linalg_eigvals _linalg_eigvals", itemsize="8"),
    _linalg(
        """_cholesky_solve_helper _linalg_solve_ex linalg_lu_solve linalg_solve_triangular
        triangular_solve""",
        result=s.BROADCAST,
    ),
    _linalg("_linalg_svd linalg_lu linalg_qr lu_unpack", result=s.FACTOR),
    _kernel_in_2_16("addr", "slices.labelled:ij,i,j>ij", "numel(vec1) * numel(vec2)"),
    Row("_int_mm", "graph", "slices.labelled:i.,.j>ij", UNTESTED, s.ROWS_BY_COLUMNS, itemsize="4"),
    Row("_weight_int8pack_mm", "kernel", "slices.labelled:i.,j.,j>ij", HOST_CODE, s.ROWS_BY_ROWS),
    _grid_sampler("grid_sampler_2d", "graph, 2.11 kernel", "slices.labelled:nc..,nhw.>nchw"),
    _grid_sampler("grid_sampler_3d", "kernel", "slices.labelled:nc...,ndhw.>ncdhw"),
    Row("grid_sampler_2d_backward grid_sampler_3d_backward", "kernel", "slices.samples", KERNELS),
    Row("im2col", "kernel", "slices.samples slices.decomposed", "pytorch#185663", s.UNFOLDED),
    Row("col2im", "kernel", "slices.samples slices.decomposed", "pytorch#185663", s.FOLDED),
    _kernel_in_2_16("lstm.input", "layers.lstm", s.GATES, is_composite=True),
    Row("unfold_backward", "kernel", "moves.fold_windows", HOST_CODE, "numel(input_sizes)"),
    # ---- Sliding windows
    _convolution(
        "convolution.default _convolution.default", "convolve", s.CONVOLVED, s.CONVOLVED_LENGTH
    ),
    _convolution(
        "convolution_backward.default", "gradients", "numel(input)", "size(grad_output, 2 + d)"
    ),
    _pooling("avg_pool2d max_pool2d", "pool", result=s.pooled(2)),
    _pooling("avg_pool3d", "pool", result=s.pooled(3)),
    _pooling("max_pool2d_with_indices", "pool", result=s.pooled(2), itemsize="8"),
    _pooling("max_pool3d_with_indices", "pool", result=s.pooled(3), itemsize="8"),
    _pooling(_gradients("avg_pool2d avg_pool3d"), "gradient"),
    Row(
        "max_pool2d_backward", "graph, 2.16 kernel", "pooling.gradient pooling.by_indices", _POOLING
    ),
    _pooling(_gradients("max_pool2d_with_indices max_pool3d_with_indices"), "to_indices"),
    _pooling("adaptive_max_pool2d_backward", "to_indices"),
    Row("max_unpool2d max_unpool3d", "kernel", "pooling.to_indices", _POOLING, s.RESIZED),
    Row("adaptive_max_pool2d", "graph", "slices.planes", _POOLING, s.RESIZED, itemsize="8"),
    _resampling("_adaptive_avg_pool2d adaptive_avg_pool2d", "graph", _POOLING, s.RESIZED),
    _resampling("_adaptive_avg_pool2d_backward", "graph", _POOLING, "numel(self)"),
    _resampling(_AVERAGES_3D, "graph", UNTESTED, s.RESIZED),
    _resampling(_gradients(_AVERAGES_3D), "graph", UNTESTED, "numel(self)"),
    _upsampling(_NEAREST, "graph, 2.14 safe", faults=[f.LARGE_PLANE]),
    _upsampling(f"{_LINEAR} {_OTHER_UPSAMPLING}", "safe", faults=[f.LARGE_PLANE]),
    _upsampling_gradient(_gradients(f"{_NEAREST} {_LINEAR}"), "graph, 2.15 kernel"),
    _upsampling_gradient(_gradients(_OTHER_UPSAMPLING), "kernel"),
    _padding("reflection_pad1d reflection_pad2d replication_pad2d", "graph, 2.15 kernel"),
    _padding("reflection_pad3d replication_pad3d", "graph, 2.15 kernel", f.EDGE_PADDING_5D),
    _padding("replication_pad1d", "graph, 2.13 kernel", f.LONG_REPLICATION),
    # ---- Moves
    _safe("copy_.default", "moves.copy_", HOST_CODE, f.STRIDED_COPY, f.CAST, f.CAST_TO_HOST),
    _safe("clone.default", "moves.clone", HOST_CODE, f.STRIDED_CLONE),
    Row("cat", "kernel", "moves.cat", "pytorch#189960", "total(tensors)"),
    Row("roll", "kernel", "moves.roll", "pytorch#189960"),
    Row("flip", "graph, 2.15 kernel", "moves.flip", HOST_CODE),
    _kernel_in_2_16("repeat.default", "moves.repeat", s.REPEATED),
    _kernel_in_2_16("pixel_shuffle pixel_unshuffle", "moves.shuffle_pixels"),
    Row(
        "constant_pad_nd.default",
        "graph, 2.15 kernel",
        "moves.pad",
        HOST_CODE,
        s.padded("pad"),
        faults=[f.CONSTANT_PADDING_5D],
        names="pad",
    ),
    Row("tril triu", "kernel", "moves.triangle", KERNELS),
    Row("arange range", "graph, 2.14 kernel", "moves.count", HOST_CODE, s.RANGE),
    Row("linspace", "graph, 2.14 kernel", "moves.count", HOST_CODE, "steps"),
    Row("eye", "graph, 2.12 kernel", "moves.eye", HOST_CODE, "n * (m if is_given(m) else n)"),
    Row("tril_indices triu_indices", "kernel", "", HOST_CODE, "2 * row * col", itemsize="8"),
    # ---- Indexing and counting
    _safe("index _index_put_impl", evidence=KERNELS),
    Row("gather", "graph, 2.13 safe", "indexing.gather", KERNELS),
    Row("scatter scatter_add scatter_reduce", "graph, 2.13 safe", "indexing.scatter", KERNELS),
    Row(
        "index_select",
        "graph, 2.14 safe",
        "indexing.gather",
        "pytorch#188756",
        s.INDEXED,
        faults=[f.STRIDED_TABLE, f.LARGE_SELECTION],
    ),
    Row("index_add", "graph, 2.14 kernel", "indexing.scatter", KERNELS),
    Row("index_reduce index_copy", "kernel", "indexing.scatter", KERNELS),
    Row("index_fill", "graph, 2.12 kernel", "indexing.scatter", KERNELS, s.INDEXED),
    Row(
        "embedding_dense_backward",
        "graph, 2.13 kernel",
        "indexing.embedding_gradient",
        KERNELS,
        "num_weights * size(grad_output, -1)",
        names="embedding index_select",
    ),
    Row("nonzero", "graph, 2.12 kernel, 2.14 safe", "counting.nonzero", _MASKS, s.COORDINATES, "8"),
    Row("nonzero_static", "kernel", "", HOST_CODE, "size * ndim(self)"),
    Row("masked_select", "kernel, 2.14 safe", "counting.masked_select", _MASKS, s.BROADCAST),
    Row("masked_scatter", "kernel, 2.14 safe", "counting.masked_scatter", _MASKS),
    Row("searchsorted bucketize", "kernel", "counting.search", KERNELS),
    _kernel_in_2_16("isin", "counting.isin", s.COMPARISONS, itemsize="1"),
    _kernel_in_2_16("bincount", "counting.bincount", faults=[f.COUNTED_RESULT]),
    Row(
        "repeat_interleave",
        "kernel",
        "counting.repeat_interleave",
        KERNELS,
        "output_size",
        faults=[f.COUNTED_RESULT._replace(when="not is_given(output_size)")],
    ),
    _kernel_in_2_16(_UNIQUE, "", faults=[f.ROUNDED_INVERSE], names="unique"),
    _safe_composite(_BAGS, "layers.embedding_bag", KERNELS, f.LARGE_TABLE),
    _bag("_embedding_bag _embedding_bag_forward_only", result="numel(offsets) * size(weight, -1)"),
    _bag(
        _gradients("_embedding_bag _embedding_bag_dense _embedding_bag_per_sample_weights"),
        result="num_weights * size(grad, -1)",
    ),
    # ---- Norms
    Row("native_layer_norm", "kernel, 2.14 safe", "slices.layers norms.normalize", KERNELS),
    _kernel_in_2_16("native_layer_norm_backward", "norms.gradients"),
    Row("_fused_rms_norm", "kernel", "norms.rms_norm", UNTESTED, names="rms_norm"),
    Row(
        "native_group_norm", "graph, 2.13 safe", "norms.normalize", KERNELS, faults=[f.MANY_GROUPS]
    ),
    Row("native_group_norm_backward", "graph, 2.13 kernel", "norms.gradients", KERNELS),
    _kernel_in_2_16(
        "native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
        "norms.normalize",
        names="batch_norm",
    ),
    _kernel_in_2_16(_gradients("native_batch_norm batch_norm"), "norms.gradients"),
    _softmax("_softmax _log_softmax", "graph, 2.15 kernel", "softmax.normalize"),
    _softmax(_SOFTMAX_GRADIENTS, "graph, 2.16 kernel", "softmax.gradient"),
    _safe_composite(
        "softmax.int log_softmax.int", "softmax.cast_and_normalize", SOURCE, f.WHOLE_CAST
    ),
    # ---- Products
    _product("mm", "self", "mat2", *f.EXPANDED_FACTOR_OF_MM, f.STRIDED_OUT_BEFORE_2_14),
    _product("bmm", "self", "mat2", f.EXPANDED_FACTOR, f.STRIDED_OUT_BEFORE_2_14),
    _product("addmm", "mat1", "mat2", f.EXPANDED_FACTOR, f.STRIDED_OUT_BEFORE_2_14),
    # MPS builds every product of addbmm before it sums them.
    _product(
        "baddbmm addbmm", "batch1", "batch2", f.EXPANDED_FACTOR, f.STRIDED_OUT, *f.IGNORED_INPUT
    ),
    _by_vector("addmv", "mat", "vec", f.EXPANDED_FACTOR, f.STRIDED_OUT),
    _by_vector("dot", "self", "tensor", f.EXPANDED_FACTOR),
    _by_vector("vdot", "self", "other", f.EXPANDED_FACTOR, names="dot"),
    # On other devices linear is made of the ops above.
    _linear(
        "linear.default",
        "products.linear",
        f"{_SAMPLES} * {_OUTPUTS}",
        ("input", "weight", _SAMPLES, _INPUTS, _OUTPUTS),
    ),
    _linear(
        "linear_backward",
        "products.linear_gradients",
        "max(numel(self), numel(weight))",
        ("grad_output", "weight", _SAMPLES, _OUTPUTS, _INPUTS),
        ("grad_output", "self", _OUTPUTS, _SAMPLES, _INPUTS),
    ),
    # ---- Ops that this package has too
    _whole(
        "scaled_dot_product_attention.default",
        "attention.attend",
        "pytorch#149261",
        s.ATTENDED,
        f.SCORES,
        f.HALF_DECODING,
        names="attention",
    ),
    # Its backward through products has no op to guard.
    _whole("cdist.default", "distances.cdist", HOST_CODE, s.DISTANCES, *_CDIST_FAULTS),
    Row("_cdist_forward", "graph", "distances.leaf", HOST_CODE, s.DIFFERENCES),
    Row("_cdist_backward", "graph", "slices.matrices", HOST_CODE, s.DIFFERENCES),
    Row(
        "histc",
        "kernel",
        "histograms.histc",
        HOST_CODE,
        "bins + 1",
        faults=[f.STUCK_COUNTS, f.PACKED_INPUT, f.BINS_FOR_EACH_VALUE],
        devices=EVERY_DEVICE,
    ),
    _whole(_QUANTILES, "histograms.quantile", SOURCE, s.QUANTILES, f.WHOLE_SORT, itemsize="8"),
    _fake_quant(
        """fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams""",
        "with_mask",
    ),
    _fake_quant(_LEARNABLE, "learnable"),
    _fake_quant(_gradients(_LEARNABLE), "learnable_gradients", f.GRID_GRADIENTS),
    _fake_quant("_fused_moving_avg_obs_fq_helper", "observe"),
    # ---- Ops with no rule, which run on the host
    _histogram(
        "histogram _histogramdd_bin_edges _histogramdd_from_bin_cts", result=s.VALUES_BY_BINS
    ),
    _histogram("_histogramdd_from_bin_tensors", result=s.VALUES_BY_CELLS),
    _kernel_in_2_16("lstm_mps_backward", "", "0", names="lstm"),
    _on_host("_ctc_loss _ctc_loss_backward", "kernel", result=s.ALIGNMENTS),
    _on_host("_compute_linear_combination _convert_weight_to_int4pack", "graph"),
    _on_host("put take", "graph, 2.15 kernel"),
    _on_host("linalg_lstsq", "graph", result=s.LEAST_SQUARES),
    _on_host("logspace", "graph", result="steps"),
    _on_host("segment_reduce", "graph", result=s.SEGMENTS),
    _on_host(_GROUPED_PRODUCTS, "graph", result=s.GROUPED_PRODUCT, itemsize="4"),
    _on_host("_weight_int4pack_mm", "kernel", result=s.ROWS_BY_SCALES),
    # ---- Ops that do no work of their own
    # They touch no element, or just one.
    _safe("""_amp_update_scale _assert_async _efficientzerotensor _fused_sdp_choice
        _local_scalar_dense _reshape_alias as_strided empty empty_strided is_set_to permute
        record_stream resize set unfold view view_as_complex view_as_real"""),
    _safe("_to_sparse mvlgamma rms_norm", evidence=HOST_CODE),  # Made of other ops.
    _safe("embedding_renorm linalg_svd _slow_conv2d_forward"),  # On the CPU.
    # Reached only through copy_, convolution, attention and lstm, which are guarded.
    _safe("""_copy_from _copy_from_and_resize _mps_convolution _mps_convolution_transpose
        mps_convolution_backward mps_convolution_transpose_backward convolution_overrideable
        convolution_backward_overrideable _scaled_dot_product_efficient_attention
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_attention_math_for_mps
        _lstm_mps"""),
]

# For an op that a later torch brings.
UNKNOWN = Row("", "graph", "pointwise.if_tagged", UNTESTED, names="other")
