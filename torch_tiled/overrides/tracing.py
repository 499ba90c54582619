"""Keeps `torch.compile` right on MPS, and `torch.export` as it is without the patch.

Inductor's Metal kernels number threads, and the steps of a reduction, with 32 bits. A huge tensor
that is fused into a sum of rows does no harm, so a graph with one is first lowered on trial. Only
the ops of a kernel that would wrap are left to the dispatcher, where they meet the patch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_tiled import internals, table
from torch_tiled.common import lazy
from torch_tiled.internals import OpOverload, compiler
from torch_tiled.internals.compiler import FALLBACK_MARK
from torch_tiled.overrides.switches import fingerprint, is_patched
from torch_tiled.table.layouts import layout_of
from torch_tiled.tiling import layout, limits_for


def install() -> None:
    compiler.decompose_in_export(lambda op: table.row_of(internals.name_of(op)).is_composite)
    # A cached graph holds what the patch decided while it was traced, and may call our operators.
    lazy.after_import(compiler.INDUCTOR, lambda: compiler.join_inductor(fingerprint, _prepare))


def _prepare(module: GraphModule, kernels: Callable[[], Any]) -> None:
    """Marks huge ops as fallbacks, until a trial lowering has no kernel that would wrap."""
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    if not is_patched() or not any(_may_be_huge(node) for graph in graphs for node in graph.nodes):
        return
    while wrong := [n for lengths, nodes in kernels() if any(map(_wraps, lengths)) for n in nodes]:
        work = {n for n in wrong if isinstance(n.target, OpOverload) and not n.target.is_view}
        huge = [n for n in work if any(map(_may_be_huge, [n, *n.all_input_nodes]))]
        if all(FALLBACK_MARK in node.meta for node in huge):
            raise RuntimeError(f"torch_tiled: {wrong} is too large for Metal. Do not compile it.")
        for node in huge:
            node.meta[FALLBACK_MARK] = True
            _keep_traced_layout(node)


def _wraps(length: Any, *, adds_guard: bool = True) -> bool:
    """Whether a loop outgrows 32 bits. Dynamo's guard recompiles once a dynamic size does."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    fits = length <= 2 * limits_for(torch.device("mps")).max_elements + 1
    return not (guard_or_false if adds_guard else statically_known_true)(fits)


def _may_be_huge(node: Node) -> bool:
    """Adds no dynamo guard, which could contradict the sizes that the user declared dynamic."""
    values = internals.pytree.tree_leaves(node.meta.get("val"))
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.is_mps]
    return any(_wraps(x.numel(), adds_guard=False) for x in tensors)


def _keep_traced_layout(node: Any) -> None:
    """Inductor expects the meta kernel's strides, which MPS may give only for contiguous inputs."""
    name, result = table.base_name(node.target.__name__), node.meta["val"]
    is_unlike = layout_of("flip" if name == "rev" else name, "mps") in ("contiguous", "first")
    if not (is_unlike and isinstance(result, torch.Tensor)) or result.is_contiguous():
        return

    def add(op: Any, source: Node, *args: Any, **options: Any) -> Node:
        with node.graph.inserting_after(source):
            new = node.graph.call_function(op, (source, *args), options)
        new.meta["val"] = op(source.meta["val"], *args, **options)
        new.meta |= {} if op.is_view else {FALLBACK_MARK: True}
        return new

    clone, permute = torch.ops.aten.clone.default, torch.ops.aten.permute.default
    users, order, plain = list(node.users), layout.storage_order(result), torch.contiguous_format
    for source in [n for n in node.all_input_nodes if isinstance(n.meta["val"], torch.Tensor)]:
        node.replace_input_with(source, add(clone, source, memory_format=plain))
    node.meta["val"] = result.contiguous()
    stored = add(clone, add(permute, node, order), memory_format=plain)
    restored = add(permute, stored, layout.inverse(order))
    for user in users:
        user.replace_input_with(node, restored)
