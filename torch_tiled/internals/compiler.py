"""The private interfaces of Dynamo, Inductor and export."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload


def decompose_in_export(is_composite: Callable[[OpOverload], bool]) -> None:
    """Export keeps an op whole if it sees a kernel for the device, as it would see the patch's."""
    name = "autograd_would_have_decomposed"
    stock: Any = getattr(torch.utils._python_dispatch, name, None)

    def would_decompose(op: OpOverload, arguments: Any) -> bool:
        return stock(op, arguments) or (torch.compiler.is_exporting() and is_composite(op))

    users = "utils._python_dispatch _subclasses.functional_tensor fx.experimental.proxy_tensor"
    for user in users.split():
        if module := sys.modules.get(f"torch.{user}"):
            setattr(module, name, would_decompose)


def with_unrelated_sizes() -> Any:
    """A context in which the compiler does not assume that equal sizes will stay equal."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]


def compiled_on_call(function: Any, samples: Sequence[torch.Tensor], backend: Any) -> Any:
    """Tracing gives the function code of its own, by which dynamo caches what it compiles.

    It runs on proxies, which know `is_cpu`, and after a `to` their dtype. `make_fx` would know
    more, but patches torch for all threads.
    """

    class Tracer(torch.fx.proxy.GraphAppendingTracer):
        def proxy(self, node: Any) -> Any:
            proxy: Any = super().proxy(node)
            proxy.is_cpu = samples[0].is_cpu
            proxy.dtype = node.args[1] if node.target == "to" else None
            return proxy

    tracer = Tracer(graph := torch.fx.Graph())
    proxies = [tracer.proxy(graph.placeholder(f"x{n}")) for n in range(len(samples))]
    with torch._C._EnableTorchFunction():
        results = function(*proxies)
    graph.output([each.node for each in results])
    forward = torch.fx.GraphModule({}, graph).forward
    return torch.compile(forward, backend=backend, dynamic=True, fullgraph=True)


_EXACT_INDUCTOR = {
    "pattern_matcher": False,  # It reorders the arithmetic of a softmax.
    "emulate_precision_casts": True,  # In Triton this also keeps a product apart from its sum.
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp.enable_floating_point_contract_flag": "off",
    "deterministic": True,  # Or timings would choose the order of a sum.
    "compile_threads": 1,
}


def compile_exactly(graph: Any, inputs: Sequence[Any]) -> Any:
    """Inductor's kernel for a graph, with each op rounded as it is written."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch import _inductor

        known = _EXACT_INDUCTOR.keys() & _inductor.list_options()
        return _inductor.compile(graph, [*inputs], {name: _EXACT_INDUCTOR[name] for name in known})


INDUCTOR = "torch._inductor.compile_fx"
FALLBACK_MARK = "should_fallback"  # In a node's `meta`: Inductor calls the op, and writes no code.


def join_inductor(cache_key: Callable[[], str], prepare: Callable[[Any, Any], None]) -> None:
    """`prepare` gets each module that is about to be lowered, and a function that does so on trial.

    That yields, for each kernel on MPS, the lengths of its loops and the graph's nodes in it.
    """
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    # A pass for a device that does not exist, since a user may overwrite `cache_key_tag`.
    members = {"__call__": lambda *_: None, "uuid": lambda _: cache_key()}
    custom_backend_passes["torch_tiled"] = type("Key", (CustomGraphModulePass,), members)()
    inductor: Any = sys.modules[INDUCTOR]
    stock, context = inductor.GraphLowering, inductor.V

    def kernels(*args: Any, **options: Any) -> Iterator[tuple[Any, Any]]:
        trial, steps = stock(*args, **options), list[Any]()
        keep: Any = steps.extend
        note = inductor.config.patch(_post_fusion_custom_pass=lambda new: keep(new) or new)
        trial.freeze_runtime_asserts()
        with note, context.set_graph_handler(trial), context.set_extern_kernel_nodes([]):
            trial.run(*trial.example_inputs)
            trial.codegen()
        for each in args[0].modules():  # Torch 2.10 notes the nodes here, and we will add some.
            vars(getattr(each, "graph", each)).pop("_inductor_kernel_metadata_node_to_idx_map", 0)
        as_size = partial(trial.sizevars.shape_env.create_symintnode, hint=None)
        for step in steps:
            if hasattr(step, "group") and step.group[0].type == "mps":
                nodes = {node for part in step.get_nodes() for node in part.node.get_origins()}
                yield map(as_size, step.group[1]), nodes

    def start(self: Any, module: Any, *args: Any, **options: Any) -> None:
        if not options.get("aot_mode"):  # Such a program may run where the patch is not.
            prepare(module, partial(kernels, module, *args, **options))
        stock.__init__(self, module, *args, **options)

    inductor.GraphLowering = type("GraphLowering", (stock,), {"__init__": start})
