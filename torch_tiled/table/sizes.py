"""Formulas for the most elements that a call allocates. overrides/formulas.py has their syntax."""


def batch_of(*matrices: str) -> str:
    """How many matrices these batches broadcast to."""
    sizes = ", ".join(f"size({each}, -3 - d)" for each in matrices)
    ndims = ", ".join(f"ndim({each})" for each in matrices)
    return f"prod(max({sizes}, 1) for d in range(max({ndims}, 2) - 2))"


def pooled(ndim: int) -> str:
    return (
        "prod((size(self, -1 - d) + 2 * size(padding, -1 - d) - 1"
        " - (size(kernel_size, -1 - d) - 1) * (size(dilation, -1 - d) or 1))"
        " // (size(stride, -1 - d) or size(kernel_size, -1 - d)) + 1 + ceil_mode"
        f" if d < {ndim} else size(self, -1 - d) for d in range(ndim(self)))"
    )


def padded(pad: str) -> str:
    return (
        f"prod(size(self, -1 - d) + size({pad}, 2 * d) + size({pad}, 2 * d + 1)"
        " for d in range(ndim(self)))"
    )


BROADCAST = "broadcast(operands)"
DRAWS = "others(self, -1) * max(num_samples, size(self, -1))"
RANGE = "(end - start) / step + 0.999"
REPEATED = "numel(self) * numel(repeats)"

# ---- Matrices and sequences

ROWS_BY_COLUMNS = "size(self, 0) * size(mat2, 1)"
ROWS_BY_ROWS = "size(self, 0) * size(mat2, 0)"
ROWS_BY_SCALES = "size(self, 0) * size(qScaleAndZeros, 1)"
# Factors of unequal ndim put their groups side by side, in one matrix.
GROUPED_PRODUCT = (
    "size(self, -2) * size(mat2, -1)"
    " * (max(numel(offs), size(self, -3), 1) if ndim(self) == ndim(mat2) else 1)"
)
# One factor may be square.
FACTOR = f"{batch_of('first')} * prod(max(size(first, -2), size(first, -1)) for d in range(2))"
# The solution is computed in a copy of `b` that is as long as the matrix's longer side.
LEAST_SQUARES = (
    f"{batch_of('self', 'b')} * max(size(self, -2), size(self, -1))"
    " * (size(b, -1) if ndim(b) == ndim(self) else 1)"
)
DISTANCES = f"{batch_of('x1', 'x2')} * size(x1, -2) * size(x2, -2)"
DIFFERENCES = f"{DISTANCES} * size(x1, -1)"
ATTENDED = f"{batch_of('query', 'key', 'value')} * size(query, -2) * size(value, -1)"
# Every gate of every layer and step is kept for the gradient.
GATES = "others(input, -1) * 4 * size(hx, 0) * size(hx, -1)"
ALIGNMENTS = "others(log_probs, -1) * (2 * size(targets, -1) + 1)"

# ---- Images

RESIZED = "numel(output_size) * prod(size(self, d) for d in range(ndim(self) - ndim(output_size)))"
FOLDED = "others(self, -1) / numel(kernel_size) * numel(output_size)"
UNFOLDED = (
    "numel(kernel_size) * prod((size(self, -1 - d) + 2 * size(padding, -1 - d)"
    " - size(dilation, -1 - d) * (size(kernel_size, -1 - d) - 1) - 1) // size(stride, -1 - d)"
    " + 1 if d < 2 else size(self, -1 - d) for d in range(ndim(self)))"
)
CONVOLVED_LENGTH = (
    "((size(input, 2 + d) - 1) * size(stride, d) + size(output_padding, d) + 1"
    " + size(dilation, d) * (size(weight, 2 + d) - 1) - 2 * size(padding, d) if transposed"
    " else (size(input, 2 + d) + 2 * size(padding, d) - 1"
    " - size(dilation, d) * (size(weight, 2 + d) - 1)) // size(stride, d) + 1)"
)
CONVOLVED = (
    "size(input, 0) * (size(weight, 1) * groups if transposed else size(weight, 0))"
    f" * prod({CONVOLVED_LENGTH} for d in range(ndim(input) - 2))"
)

# ---- Indexing and counting

INDEXED = "others(self, dim) * numel(index)"
COORDINATES = "numel(self) * ndim(self)"
COMPARISONS = "numel(elements) * numel(test_elements)"
SEGMENTS = "others(data, axis) * max(size(lengths, -1), size(offsets, -1))"
VALUES_BY_BINS = "numel(self) * (1 + (numel(bins) if ndim(bins) else bins))"
VALUES_BY_CELLS = "others(self, -1) * prod(numel(bins) for d in range(size(self, -1)))"
ROW_OF_QUANTILE = "(size(self, dim) if is_given(dim) and ndim(self) else numel(self))"
QUANTILES = f"numel(self) * max(numel(q) / {ROW_OF_QUANTILE}, 1)"
