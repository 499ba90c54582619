"""Joins pointwise nodes, and the reductions above them, into one compiled kernel.

A compiled `exp` rounds otherwise than torch's own, and each element must have one value. So an op
is joined only if it gives the same bits, or feeds a sum through ops that cannot magnify its error.
"""

import enum
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiled import internals
from torch_tiled.backends.dtypes import HALF_TYPES, accumulation_dtype
from torch_tiled.backends.shared import reducers
from torch_tiled.deferring.graph import boxes, kernels, views
from torch_tiled.deferring.graph.boxes import Box
from torch_tiled.deferring.graph.node import Leaf, Need, NewBlock, Node
from torch_tiled.deferring.graph.pointwise import SHORT_ROW, Pointwise, laid_out, opened
from torch_tiled.internals import OpOverload
from torch_tiled.tiling import layout
from torch_tiled.tiling.call import signature_of

LEAST_ELEMENTS = 2**27  # Of a node, in one pass. A smaller job never waits for the compiler.
LEAST_BLOCK = 2**15  # A thin block at an edge is not worth a kernel for its layout.
_MOST_VISITS, _MOST_OPERANDS = 160, 40
_MOST_METAL_OPERANDS = 20  # Metal binds 31 buffers, with the results and the sizes.

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_MOVES = {"neg", "where", "masked_fill", "_to_copy"}
_LINEAR = _ARITHMETIC | _MOVES | {"sigmoid_backward", "tanh_backward"}
_LOGICAL = {f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "not")}
_EXACT = _ARITHMETIC | _COMPARISONS | _MOVES | _LOGICAL | {"abs", "threshold_backward", "pow"}
_CLAMPS = {"clamp", "clamp_max", "clamp_min", "maximum", "minimum", "relu"}  # They may flip a zero.
# CUDA divides by multiplying, and Metal may contract a product with a sum.
_EXACT_ON = {"cpu": _EXACT, "cuda": _EXACT - {"div"}, "mps": _EXACT - {"div", "mul", "pow"}}
_CURVES = {"exp", "exp2", "expm1", "log", "log1p", "log2", "sqrt", "rsqrt", "reciprocal"}
_SCALINGS = {"mul", "div", "neg", "_to_copy", "sqrt", "rsqrt", "reciprocal"}
_ACTIVATIONS = {"sigmoid", "tanh", "sin", "cos", "erf", "silu", "gelu", "softplus", "leaky_relu"}
_COMPILED = _EXACT | _CLAMPS | _LINEAR | _CURVES | _ACTIVATIONS


class _Tolerance(enum.Enum):
    """How far a joined op's result may be from its one value."""

    NONE = enum.auto()
    RELATIVE = enum.auto()  # By its own last bits. That suits an exponent, or a divisor.
    OF_A_TERM = enum.auto()  # By the last bits of its operands, as any term of a sum is.


class _Value(NamedTuple):
    kind: str  # "operands" or "steps".
    place: int


class _Step(NamedTuple):
    op: OpOverload
    arguments: tuple[tuple[str, Any], ...]
    dtype: torch.dtype


class Reduction(NamedTuple):
    """A reduction that a kernel makes of its block. The kinds are those of `Reducer`."""

    kind: str
    dims: tuple[int, ...]
    dtype: torch.dtype

    def state_of(self, block: Tensor) -> Sequence[Tensor]:
        if self.kind == "softmax":
            return reducers.normalizer(self.dims).part((), block.to(self.dtype))
        return [block.sum(self.dims, True, dtype=self.dtype)]


def may_compile(node: Node, share: float = 1) -> bool:
    """Beside a convolution, pointwise ops take too little of the time."""
    is_large = share * math.prod(node.shape) >= LEAST_ELEMENTS
    return is_large and not node.has_windows and kernels.has_compiler(node.device.type)


def _only_scales(node: Pointwise) -> bool:
    exponent = node.arguments.get("exponent")
    return node.name in _SCALINGS or (isinstance(exponent, int | float) and abs(exponent) <= 4)


def _is_joined(node: Node, tolerance: _Tolerance) -> bool:
    if not isinstance(node, Pointwise):
        return False
    given, dtypes = node.arguments, {node.dtype, *(each.dtype for each in node.operands)}
    if node.kept or "rounding_mode" in given or any(each.is_complex for each in dtypes):
        return False
    is_relative = tolerance == _Tolerance.RELATIVE and _only_scales(node)
    if is_relative or tolerance == _Tolerance.OF_A_TERM:
        return node.name in _COMPILED
    is_one_op = given.get("alpha", 1) == 1 and given.get("exponent", 2) == 2
    has_halves = node.dtype in HALF_TYPES or (node.name not in _MOVES and dtypes & {*HALF_TYPES})
    is_exact = node.name in _EXACT_ON[node.device.type] and is_one_op and not has_halves
    return is_exact and (node.rounds or node.dtype == torch.bool)


def _of_operand(node: Pointwise, name: str, tolerance: _Tolerance) -> _Tolerance:
    is_term = tolerance == _Tolerance.OF_A_TERM
    if is_term and node.name in _LINEAR and (node.name, name) != ("div", "other"):
        return tolerance
    is_smooth = is_term and node.name in ("exp", "exp2", "sigmoid", "tanh")
    is_relative = is_smooth or (tolerance != _Tolerance.NONE and _only_scales(node))
    return _Tolerance.RELATIVE if is_relative else _Tolerance.NONE


class Program:
    """The steps that give the roots, which have one shape, from operands of that shape."""

    def __init__(self, roots: Sequence[Node], *, are_terms: bool) -> None:
        self.operands: list[Node] = []
        self.steps: list[_Step] = []
        self._are_terms, self._device = are_terms, roots[0].device
        self._values: dict[Any, _Value] = {}
        self._visits = 0
        tolerance = _Tolerance.OF_A_TERM if are_terms else _Tolerance.NONE
        self._roots = tuple(self._value_of(each, tolerance) for each in roots)

    def _value_of(self, node: Node, tolerance: _Tolerance) -> _Value:
        source, affine = views.identity_of(node)
        tolerance = tolerance if node.rounds and source.values is None else _Tolerance.NONE
        if tolerance != _Tolerance.NONE and not source.kept and (formula := source.formula):
            return self._value_of(views.strided(formula, affine) if affine else formula, tolerance)
        key = source, affine, tolerance if isinstance(source, Pointwise) else None
        if key not in self._values:
            self._visits += 1
            has_room = self._visits < _MOST_VISITS and len(self.operands) < _MOST_OPERANDS
            # What is broadcast from a large node is computed once, by a kernel of its own.
            is_repeated = math.prod(source.shape) < math.prod(node.shape)
            is_joined = has_room and not is_repeated and _is_joined(source, tolerance)
            self._values[key] = self._step(node, tolerance) if is_joined else self._operand(node)
        return self._values[key]

    def _operand(self, node: Node) -> _Value:
        view = views.values_of(node)
        if view is not None and layout.distinct_bytes(view) * SHORT_ROW <= view.nbytes:
            # One coordinate of each point can then be read by whole vectors.
            node = Leaf(layout.unexpanded(view).contiguous().expand(node.shape))
        self.operands.append(node)
        return _Value("operands", len(self.operands) - 1)

    def _step(self, node: Node, tolerance: _Tolerance) -> _Value:
        source, arguments = views.identity_of(node)[0], opened(node)[1]
        assert isinstance(source, Pointwise)
        op = source.op
        dtypes = [each.dtype for each in source.operands if each.shape and each.rounds]
        takes_numbers = source.name in _ARITHMETIC | _COMPARISONS and dtypes
        divisor = source.name == "div" and tolerance != _Tolerance.NONE and arguments["other"]
        is_scaled = dtypes and isinstance(divisor, int | float) and 2**-60 < abs(divisor) < 2**60
        kind = "mul" if is_scaled else source.name  # A product is several times as quick.
        for name, each in [*arguments.items()]:
            number = each.values if isinstance(each, Leaf) and not each.shape else each
            number = 1 / number if is_scaled and name == "other" else number
            if takes_numbers and name in ("self", "other") and not isinstance(number, Node):
                # As an operand, so that another number needs no other kernel.
                number = torch.as_tensor(number, dtype=accumulation_dtype(dtypes[0]))
                op = internals.find_op(f"{kind}.Tensor") if name == "other" else op
            if isinstance(number, Tensor):
                arguments[name] = self._operand(Leaf(number.to(self._device)))
            elif isinstance(each, Node) and not each.shape:
                arguments[name] = self._operand(each)
            elif isinstance(each, Node):
                arguments[name] = self._value_of(each, _of_operand(source, name, tolerance))
        self.steps.append(_Step(op, tuple(arguments.items()), source.dtype))
        return _Value("steps", len(self.steps) - 1)

    def needs(self, box: Box) -> list[Need]:
        return [(each, box if each.shape else ()) for each in self.operands]

    def kernel(self, reductions: Sequence[Reduction] = ()) -> kernels.Kernel | None:
        """It takes the operands' blocks. With no `reductions` it also takes one more, to fill."""
        ops = len(self.steps) + sum(1 + (each.kind == "softmax") for each in reductions)
        if ops < 2 or (self._device.type == "mps" and len(self.operands) > _MOST_METAL_OPERANDS):
            return None
        steps, dtypes = tuple(self.steps), tuple(each.dtype for each in self.operands)
        key = repr(steps), self._roots, dtypes, *reductions
        function = partial(_evaluate, steps, self._roots, reductions)
        is_exact = not (self._are_terms or reductions)
        return kernels.kernel_for(key, function, self._device.type, is_exact=is_exact)


def _evaluate(
    steps: Sequence[_Step],
    roots: Sequence[_Value],
    reductions: Sequence[Reduction],
    *operands: Tensor,
) -> list[Tensor]:
    values: dict[str, Any] = {"operands": operands, "steps": []}

    def given(each: Any) -> Any:
        return values[each.kind][each.place] if isinstance(each, _Value) else each

    for op, arguments, dtype in steps:
        named = {name: given(each) for name, each in arguments}
        if dtype in HALF_TYPES and internals.name_of(op).partition(".")[0] in _ARITHMETIC:
            # Or Inductor would round a number that is an operand to the half type.
            named |= {n: given(each).float() for n, each in arguments if isinstance(each, _Value)}
        if op is torch.ops.aten.exp.default and dtype == torch.float32:
            values["steps"].append(reducers.exp_(named["self"].to(dtype, copy=True)))
        else:
            values["steps"].append(signature_of(op).call(op, named).to(dtype))
    if not reductions:
        return [operands[-1].copy_(given(roots[0]))]
    pairs = zip(reductions, map(given, roots), strict=True)
    return [each for reduction, block in pairs for each in reduction.state_of(block)]


def run(kernel: kernels.Kernel, box: Box, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
    return (kernel if boxes.volume(box) >= LEAST_BLOCK else kernel.plain)(*blocks)


class Fused(Node):
    def __init__(self, like: Node, program: Program, kernel: kernels.Kernel) -> None:
        super().__init__(like.shape, like.dtype, like.device, *program.operands)
        self._program, self._kernel, self.cost = program, kernel, 1 + len(program.steps) / 4

    def needs(self, box: Box) -> list[Need]:
        return self._program.needs(box)

    def compute(self, box: Box, blocks: list[Tensor], new: NewBlock) -> Tensor:
        full = next((each for each in blocks if each.dim() and 0 not in each.stride()), None)
        order = None if full is None or full.is_contiguous() else layout.storage_order(full)
        out = laid_out(new, boxes.lengths(box), self.dtype, order)
        run(self._kernel, box, [*blocks, out])
        return out


class Fuser:
    """The nodes that one pass computes in place of others. It covers this `share` of each."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._nodes: dict[tuple[Node, bool], Node] = {}
        self.kernels: list[kernels.Kernel] = []

    def pays_for(self, node: Node) -> bool:
        return may_compile(node, self._share)

    def __call__(self, node: Node, *, is_term: bool = False) -> Node:
        if not isinstance(views.identity_of(node)[0] if is_term else node, Pointwise):
            return node
        if (node, is_term) not in self._nodes:
            self._nodes[node, is_term] = node
            program = Program([node], are_terms=is_term) if self.pays_for(node) else None
            if program and (kernel := program.kernel()):
                fused = self._nodes[node, is_term] = Fused(node, program, kernel)
                # A schedule needs each node's number to be below those of its users.
                fused.number = fused.number if is_term else node.number
                self.kernels.append(kernel)
        return self._nodes[node, is_term]
