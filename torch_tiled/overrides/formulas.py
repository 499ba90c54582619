"""The table's formulas, which both the Python check and the native one evaluate.

A formula is a Python expression over an op's arguments, by their names in its schema. It has
numbers, arithmetic, comparisons, `and`, `or`, `not`, `if`, `min`, `max`, the `MEASURES`, the
`LIMITS`, and `prod(... for d in range(...))`. An argument that the call lacks counts as 0. `first`
is the first tensor, `operands` are all of them, and an in-place op's `out` is its `self`.
"""

import ast
import math
from collections.abc import Callable, Mapping
from functools import cache
from itertools import zip_longest
from typing import Any

from torch import Tensor

from torch_tiled.common.tensors import tensors_in
from torch_tiled.tiling import Limits, layout

LIMITS = ("max_elements", "max_bytes", "max_inner", "budget", "defer_above")


def _shape(value: Any) -> Any:
    """A list of numbers is a shape of its own."""
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        value = value[0]
    return value.shape if isinstance(value, Tensor) else value if isinstance(value, list) else ()


def _size(value: Any, dim: int) -> int:
    shape = _shape(value)
    if isinstance(value, list) and len(shape) == 1:
        return shape[0]  # One number stands for all dimensions.
    return shape[dim] if -len(shape) <= dim < len(shape) else 0


def _count(shape: Any) -> int:
    """An empty dimension counts as 1, since a sum along it has as many elements as the rest."""
    return math.prod([length or 1 for length in shape])


def _numel(value: Any) -> int:
    if tensors := tensors_in(value):
        return max(_count(each.shape) for each in tensors)
    return 0 if value is None else _count(_shape(value))


def _broadcast(value: Any) -> int:
    shapes = [reversed(each.shape) for each in tensors_in(value)]
    return _count([max(lengths) for lengths in zip_longest(*shapes, fillvalue=1)])


def _most(measure: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
    return lambda value: max(map(measure, tensors_in(value)), default=0)


# As in gate/formula.h.
MEASURES: dict[str, Callable[..., Any]] = {
    "size": _size,
    "ndim": lambda value: len(_shape(value)),
    "numel": _numel,
    "others": lambda value, dim: _count(_shape(value)) // (_size(value, dim) or 1),
    "total": lambda value: sum(each.numel() for each in tensors_in(value)),
    "bytes": lambda value: sum(map(layout.distinct_bytes, tensors_in(value))),
    "broadcast": _broadcast,
    "span": _most(lambda tensor: max(_count(tensor.shape), layout.span(tensor))),
    "reach": _most(lambda tensor: max(_count(tensor.shape), layout.reach(tensor))),
    "offset": _most(Tensor.storage_offset),
    "itemsize": _most(lambda tensor: tensor.itemsize),
    "dtype_of": lambda value: getattr(value, "dtype", None),
    "is_given": lambda value: value is not None,
    "is_tensor": lambda value: isinstance(value, Tensor),
    "is_contiguous": _most(Tensor.is_contiguous),
    "is_plain": _most(layout.is_plain),
    "is_expanded": _most(layout.is_expanded),
    "is_floating": _most(Tensor.is_floating_point),
    "is_complex": _most(Tensor.is_complex),
    "is_on_host": _most(lambda tensor: tensor.is_cpu),
    "requires_grad": _most(lambda tensor: tensor.requires_grad),
}
_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//"}
_ORDER = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}
_OPERATORS: dict[Any, str] = {**_ARITHMETIC, **_ORDER, ast.And: "and", ast.Or: "or"}


def _translate(node: ast.expr) -> tuple[str, str]:
    """The formula as Python over `arguments` and `limits`, and in the gate's prefix notation."""

    def applied(operator: str, pattern: str, *parts: ast.expr) -> tuple[str, str]:
        python, native = zip(*map(_translate, parts), strict=True)
        return f"({pattern.format(*python)})", " ".join([operator, str(len(parts)), *native])

    def between(operator: ast.AST, *parts: ast.expr) -> tuple[str, str]:
        symbol = _OPERATORS[type(operator)]
        return applied(symbol, f" {symbol} ".join(["{}"] * len(parts)), *parts)

    match node:
        case ast.Constant(value) | ast.UnaryOp(ast.USub(), ast.Constant(value)):
            number = str(value) if isinstance(node, ast.Constant) else f"-{value!s}"
            return number, f"number {number}"
        case ast.Name("d"):
            return "d", "d"
        case ast.Name(name) if name in LIMITS:
            return f"limits.{name}", f"limit {LIMITS.index(name)}"
        case ast.Name(name):
            return f"(arguments.get({name!r}) or 0)", f"value {name}"
        case ast.Call(ast.Name(measure), [ast.Name(name), *dim]) if measure in MEASURES:
            python, native = _translate(dim[0]) if dim else ("", "")
            return f"{measure}(arguments.get({name!r}), {python})", f"{measure} {name} {native}"
        case ast.Call(ast.Name("min" | "max" as function), parts):
            return applied(function, f"{function}({', '.join(['{}'] * len(parts))})", *parts)
        case ast.Call(
            ast.Name("prod"), [ast.GeneratorExp(term, [ast.comprehension(_, ast.Call(_, [count]))])]
        ):
            return applied("prod", "prod([{} for d in range({})])", term, count)
        case ast.UnaryOp(ast.Not(), part):
            return applied("not", "not {}", part)
        case ast.IfExp(condition, chosen, otherwise):
            return applied("if", "{1} if {0} else {2}", condition, chosen, otherwise)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return between(operator, left, right)
        case ast.BoolOp(operator, parts):
            return between(operator, *parts)
    raise SyntaxError(f"a formula cannot have {ast.unparse(node)}")


@cache
def _translations(formula: str) -> tuple[str, str]:
    return _translate(ast.parse(formula, mode="eval").body)


@cache
def for_python(formula: str) -> Callable[[Mapping[str, Any], Limits], Any]:
    source = f"lambda arguments, limits: {_translations(formula)[0]}"
    return eval(source, {**MEASURES, "prod": math.prod, "__name__": __name__})


def for_gate(formulas: list[str]) -> str:
    """A program that holds if any of the formulas does."""
    return " ".join(["or", str(len(formulas)), *(_translations(each)[1] for each in formulas)])
