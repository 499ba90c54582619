"""What goes wrong below the limits: wrong numbers, aborts, missing kernels and huge temporaries."""

from functools import partial

from torch_tiled.table.entries import EVERY_DEVICE, Fault
from torch_tiled.table.sizes import INDEXED, ROW_OF_QUANTILE, batch_of

HOST_CODE = "the wheels' host code"
KERNELS = "the wheels' Metal kernels"
SOURCE = "torch's source"

_everywhere = partial(Fault, devices=EVERY_DEVICE)

# ---- Products. The blanks are the two factors, and the lengths of one product.

FAULTY_INNER, FAULTY_WIDTH, SAFE_COMPLEX_INNER = 32767, 16, 2048

MAX_INNER = _everywhere("max_inner", "{inner} > max_inner", "the setting")
LONG_INNER = Fault(
    "long inner dimension",
    f"{{inner}} >= {FAULTY_INNER} and min({{rows}}, {{columns}}) >= {FAULTY_WIDTH}"
    f" and max_inner > {2**62}",  # A setting replaces this limit.
    "pytorch#195163",
    until_gpu_family=9,
)
COMPLEX_INNER = Fault(
    "complex inner dimension",
    f"{{inner}} > {SAFE_COMPLEX_INNER} and is_complex({{a}})",
    "pytorch#167727",
)
_MACOS_27_0_0 = (27,), (27, 0, 1)
EXPANDED_FACTOR = Fault(
    "expanded operand",
    "(is_expanded({a}) or is_expanded({b})) and (is_floating({a}) or is_complex({a}))",
    "pytorch#180201",
    cure="products.copy_expanded",
    macos=[((15,), (26, 4)), _MACOS_27_0_0],
)
# From 2.12 mm makes that copy itself, except on one release of macOS.
EXPANDED_FACTOR_OF_MM = (
    EXPANDED_FACTOR._replace(until=(2, 12)),
    EXPANDED_FACTOR._replace(since=(2, 12), macos=[_MACOS_27_0_0], evidence="pytorch#180236"),
)
STRIDED_OUT = Fault(
    "strided out",
    "is_given(out) and not is_plain(out)",
    "pytorch#193385",
    cure="products.copy_into_out",
    macos=[((), (26,))],
)
STRIDED_OUT_BEFORE_2_14 = STRIDED_OUT._replace(until=(2, 14), evidence="pytorch#187255")
_IGNORED_INPUT = partial(Fault, "beta=0 keeps NaN", cure="products.add_to_zero")
IGNORED_INPUT = (
    _IGNORED_INPUT("beta == 0 and is_complex(self)", "pytorch#194442"),
    _IGNORED_INPUT("beta == 0 and is_floating(self)", "pytorch#187522", until=(2, 14)),
)

# ---- Attention and distances

_HEADS = batch_of("query", "key", "value", "attn_mask")
_LENGTHS = "(size(query, -2) + size(key, -2))"
_WIDTHS = "(size(query, -1) + size(value, -1))"
LAYERS_IN_BUDGET = 16  # Stock keeps every layer's scores for backward.
SCORES = _everywhere(
    "attention scores",
    f"{_HEADS} * (3 * size(query, -2) * size(key, -2) + 2 * {_LENGTHS} * {_WIDTHS})"
    " > min(max_elements, min(max_bytes, budget) / max(itemsize(query), 4))"
    f" or requires_grad(operands) and {_HEADS}"
    f" * size(query, -2) * size(key, -2) * max(itemsize(query), 4) * {LAYERS_IN_BUDGET} > budget"
    " or max(size(key, -2), size(key, -1))"
    f" > min(max_inner, {SAFE_COMPLEX_INNER} if is_complex(key) else {FAULTY_INNER - 1})",
    "pytorch#149261",
    confirm="attention.builds_too_many_scores",
)
HALF_DECODING = Fault(
    "half-precision decoding",
    "itemsize(query) == 2 and size(query, -2) <= 8 and size(key, -2) >= 1024",
    "pytorch#174861",
    until=(2, 11),
)

HALF_DISTANCES = Fault(
    "half-precision distances", "itemsize(x1) == 2", "pytorch#136748", devices=("cpu", "cuda")
)
_POINTS = "max(size(x1, -2), size(x2, -2))"
DIFFERENCES = _everywhere(
    "temporaries of cdist",
    f"3 * {batch_of('x1', 'x2')} * (2 * {_POINTS} * (size(x1, -1) + 2) + size(x1, -2)"
    f" * size(x2, -2) * (1 if p == 2 and not compute_mode and {_POINTS} > 25"
    " else size(x1, -1) + 1)) > min(max_elements, min(max_bytes, budget) / itemsize(x1))"
    f" or max({_POINTS}, size(x1, -1) + 2) > min(max_inner, {FAULTY_INNER - 1})",
    HOST_CODE,
    confirm="distances.builds_too_much",
)
NO_DISTANCE_GRADIENT = Fault(
    "no kernel for the gradient",
    "requires_grad(x1) or requires_grad(x2)",
    HOST_CODE,
    confirm="distances.skips_products",
    until=(2, 13),
)

# ---- Histograms, quantiles and sorts

STUCK_COUNTS = _everywhere(
    "counts stick",
    f"numel(self) > ({2**24} if itemsize(self) > 2 else 256) or not is_floating(self)",
    "pytorch#96613, pytorch#176879",
    confirm="histograms.loses_counts",
)
PACKED_INPUT = _everywhere(
    "a copy of the input",
    "not is_contiguous(self) and numel(self) * itemsize(self) > budget",
    SOURCE,
)
BINS_FOR_EACH_VALUE = Fault(
    "bins for each value",
    "bins > 8000 or numel(self) * bins > min(max_elements, min(max_bytes, budget) / 4)",
    "pytorch#192164, pytorch#195446",
    until=(2, 15),
)
WHOLE_SORT = _everywhere(
    "a whole sort",
    # A copy, the sorted values with their indices, a mask of NaN, and six numbers for each result.
    f"itemsize(self) == 2 or {ROW_OF_QUANTILE} > {2**24} or numel(self) * (2 * itemsize(self) + 17"
    f" + 48 * numel(q) / {ROW_OF_QUANTILE}) > budget",
    "pytorch#64947",
)
_SORTABLE = "budget // (2 * itemsize(self) + 8)"
SORTING_BUFFERS = Fault(
    "sorting buffers",
    # Where k is so large that tiles could not keep the budget either, torch may as well try.
    f"numel(self) > {_SORTABLE} and 32 * k <= {_SORTABLE}",
    HOST_CODE,
)
ROUNDED_INVERSE = Fault(
    "inverse of large integers",
    "return_inverse and itemsize(self) == 8 and not is_complex(self)",
    "pytorch#195595",
    cure="counting.invert_unique",
    confirm="counting.has_large_integers",
)
COUNTED_RESULT = Fault(
    "a result that the values make too long", "1", HOST_CODE, confirm="counting.is_too_long"
)

# ---- Pointwise ops and copies. `max_elements` is 2**31 - 1, so here it stands for 2 GiB.

_OVER_2_GIB = "max(span(operands), broadcast(operands)) * itemsize(operands) > max_elements"
TWO_BOUNDS = Fault(
    "two tensor bounds over 2 GiB",
    f"is_tensor(min) and is_tensor(max) and {_OVER_2_GIB}",
    "pytorch#189624",
    until=(2, 15),  # 2.14.1 has the cure, but 2.14.0 may not.
)
TENSOR_WEIGHT = Fault(
    "tensor weight over 2 GiB",
    f"is_tensor(weight) and {_OVER_2_GIB}",
    KERNELS,
    since=(2, 12),
    until=(2, 15),
)
_CASTS = "dtype_of(self) != dtype_of(src)"
_EITHER_SIDE = (  # The blank is a measure.
    "(not is_on_host(self) and {0}(self) > max_elements"
    " or not is_on_host(src) and {0}(src) > max_elements)"
)
STRIDED_COPY = Fault(
    "strided copy",
    f"{_EITHER_SIDE.format('span')}"
    " and not (is_contiguous(self) and is_contiguous(src) and numel(self) == numel(src))",
    "pytorch#182052",
    until=(2, 13),
)
CAST = Fault("cast", f"{_CASTS} and {_EITHER_SIDE.format('reach')}", HOST_CODE, until=(2, 13))
CAST_TO_HOST = Fault(
    "cast to the host",
    f"is_on_host(self) and {_CASTS}"
    " and max(offset(src) * itemsize(src) / 2, span(src)) > max_elements",
    HOST_CODE,
    since=(2, 13),
)
_STRIDED_SELF = "span(self) > max_elements and not is_contiguous(self)"
STRIDED_CLONE = STRIDED_COPY._replace(when=_STRIDED_SELF)
STRIDED_ZEROS = Fault(
    "strided fill",
    "reach(self) > max_elements and not is_contiguous(self)",
    HOST_CODE,
    until=(2, 12),
)
STRIDED_TABLE = Fault("strided table", _STRIDED_SELF, KERNELS, since=(2, 14))
# Its offsets have 64 bits, but a launch has a thread for each element of the result.
LARGE_SELECTION = Fault("large result", f"{INDEXED} > max_elements", KERNELS, since=(2, 14))
LARGE_TABLE = Fault("large table", "span(weight) > max_elements and not sparse", KERNELS)
WHOLE_CAST = Fault(
    "a cast of the whole input",
    "is_given(dtype) and dtype != dtype_of(self)"
    " and (reach(self) > max_elements or 4 * numel(self) > max_bytes)",
    SOURCE,
)

# ---- Images

# These kernels index with 64 bits, but a launch has a thread for each pixel or group.
LARGE_PLANE = Fault(
    "large plane",
    "max(numel(output_size), others(self, 1) / size(self, 0)) > max_elements",
    KERNELS,
)
MANY_GROUPS = Fault("many groups", "max(N * group, C // group * HxW) > max_elements", HOST_CODE)

_PADDING_5D = Fault("5-D padding", "", "pytorch#194922", cure="resampling.resample", until=(2, 15))
# The fault needs 65,536 elements after a padded dimension. Padding may add to those.
CONSTANT_PADDING_5D = _PADDING_5D._replace(
    when="ndim(self) >= 5 and prod(size(self, -1 - d) + max(size(pad, 2 * d), 0)"
    " + max(size(pad, 2 * d + 1), 0) for d in range(max(ndim(pad) // 2 - 1, 1))) >= 65536",
    cure="",
)
EDGE_PADDING_5D = _PADDING_5D._replace(
    when="prod(size(self, -1 - d) + max(size(padding, 2 * d), 0)"
    " + max(size(padding, 2 * d + 1), 0) for d in range(2)) >= 65536"
)
LONG_REPLICATION = Fault(
    "long replication padding",
    "max(size(self, -1) + size(padding, 0) + size(padding, 1), size(self, -1), size(self, -2),"
    " size(self, -3)) > 65000",
    "pytorch#135442",
    cure="resampling.resample",
    until=(2, 13),
)
LONGEST_CONVOLUTION = 65536
LONG_CONVOLUTION = Fault(
    "long convolution",
    f"not prod(max({{length}}, size(input, 2 + d)) <= {LONGEST_CONVOLUTION}"
    " for d in range(ndim(input) - 2))"
    f" or max(size(input, 0), size(weight, 0), size(weight, 1) * groups) > {LONGEST_CONVOLUTION}",
    "pytorch#144445",
    macos=[((), (15, 1))],
)

# ---- Fake quantization

NO_KERNEL = Fault("no kernel", "1", HOST_CODE)
GRID_GRADIENTS = _everywhere(
    "temporaries of the gradient",
    # Torch sums the gradients of the grid from full-size float32 tensors.
    "(8 if itemsize(self) == 4 else 20) * numel(self) > budget",
    SOURCE,
)
