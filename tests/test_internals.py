"""Each private interface of torch does what we rely on, and is used from one package only."""

import ast
import ctypes
import importlib
import re
import sys
import traceback
import uuid
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

import torch_tiled
from tests.support import simulated_mps
from tests.support.processes import run_python
from torch_tiled import internals
from torch_tiled.internals import compiler
from torch_tiled.tiling.context import scope

aten = torch.ops.aten
SOURCES = {Path(module.__file__): module for module in (internals, compiler)}
PRIVATE = re.compile(
    r"\btorch(\.(?!ops\.)\w+)*\._(?!_)|from torch\b\S* import _|torch\.__version__ *[<>]"
    r"|(?<!self)\._(schema|op|op_dk|opname|version|cdata|spec|local_tensor|current_level)\b"
)


def test_no_other_module_uses_one():
    files = Path(*torch_tiled.__path__).rglob("*.py")
    assert {file for file in files if PRIVATE.search(file.read_text())} == {*SOURCES}


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.stem)
def test_each_has_a_test_here(source):
    body, module = ast.parse(source.read_text()).body, SOURCES[source].__name__.split(".")[-1]
    targets = [
        getattr(node, "target", None) or getattr(node, "targets", [node])[0] for node in body
    ]
    names = {getattr(node, "name", None) or getattr(node, "id", "") for node in targets}
    tested = set(re.findall(rf"{module}\.(\w+)", Path(__file__).read_text()))
    assert {name for name in names - tested if name[:1] != "_"} <= {"", "Schema", "Version"}


class Dispatched(internals.DispatchWatcher):
    def __init__(self, inside=list):
        super().__init__()
        self.ops, self.inside = [], inside

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        self.inside()
        return op(*args, **kwargs or {})


class Called(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_the_version():
    assert torch.__version__.startswith("{}.{}.".format(*internals.TORCH_VERSION))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_cuda_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream(0)):
        assert internals.cuda_stream(0) == stream.cuda_stream != 0


def test_the_library():
    assert ctypes.CDLL(internals.TORCH_LIBRARY).torch_parallel_for
    assert internals.can_compile_metal() == sys.platform.startswith("darwin")


def test_ops_and_their_schemas():
    op = internals.find_op("add.out")
    assert op is aten.add.out and internals.name_of(op) == "add.out"
    assert internals.schema_of(op).arguments[-1].is_out
    assert internals.is_view("view") and not internals.is_view("add_.Tensor")
    assert internals.takes_numbers_as_tensors(op)
    assert not internals.takes_numbers_as_tensors(aten.mm.default)


def test_kernels():
    x = torch.ones(2, 2)
    assert "mm" in internals.overloads_with_kernel("CPU")
    assert internals.has_kernel(aten.mm.default, "CPU")
    assert not internals.has_kernel(aten.matmul.default, internals.DispatchKey.CPU)
    assert not internals.has_kernel(aten.add.out, internals.TRANSFORMS_KEY)
    assert internals.entry_of(aten.mm.default)(x, x).sum() == 8
    assert internals.run_kernel(aten.matmul.default, "CompositeImplicitAutograd", x, x).sum() == 8
    assert internals.decomposition_of(aten.renorm.default)(x, 1, 0, 1).sum().round() == 2


def test_dispatch_modes():
    x, mode = torch.ones(2, requires_grad=True), Dispatched()
    internals.push_dispatch_mode(mode)
    try:
        x.sin()
        with internals.without_dispatch_modes():
            x.cos()
        with internals.below_autograd():
            x.square()
    finally:
        assert internals.pop_dispatch_mode(None) is mode
    assert mode.ops == [aten.sin.default, aten.square.default]
    keys = internals.keys_of(x) & internals.BELOW_MODES
    assert keys.highestPriorityTypeId() == internals.DispatchKey.CPU


def test_autocast():
    def look():
        with internals.as_above_the_mode():
            seen.append(torch.is_autocast_enabled("cpu"))
        seen.append(torch.is_autocast_enabled("cpu"))

    x, seen = torch.ones(2), []
    with torch.autocast("cpu"):
        with Dispatched(look):
            x.sin()
        with internals.without_autocast():
            seen.append(torch.is_autocast_enabled("cpu"))
        internals.exclude_key(internals.DispatchKey.AutocastCPU, True)
        seen.append(torch.is_autocast_enabled("cpu"))
    assert seen == [True, False, False, False]


def test_function_modes():
    x = torch.ones(2, requires_grad=True)
    with Called() as mode, internals.without_function_modes():
        with scope(*internals.function_mode_switches(inner := Called())):
            x.sin()
        x.sin()
    assert (mode.count, inner.count) == (0, 1) and not internals.is_observed()
    [(enter, leave)] = internals.function_mode_switches(mode)
    enter()
    was_observed, _ = internals.is_observed(), x.sin()
    assert leave() is mode and was_observed and mode.count == 1
    x.register_hook(lambda grad: grad.neg())
    loss = x.sum()
    with Called() as mode:
        internals.backward_under_function_modes(loss, None, None, False, None)
    assert x.grad.tolist() == [-1, -1] and mode.count


def test_subclasses():
    class Hollow(torch.Tensor):
        __torch_function__ = internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(7)

    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            raise AssertionError

    like = torch.empty(2, 3).T
    hollow = internals.hollow_tensor(Hollow, like, like.device)
    assert hollow.stride() == (1, 3) and type(hollow.sum()) is torch.Tensor
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(hollow)
    other = internals.make_wrapper(Hollow, (6,))
    internals.share_storage(other, hollow)
    assert len({internals.storage_id(each.untyped_storage()) for each in (other, hollow)}) == 1
    internals.set_geometry(other, real := torch.ones(4, 5)[1:].T)
    assert (other.stride(), other.storage_offset()) == ((1, 5), 5)
    assert other.untyped_storage().data_ptr() == real.untyped_storage().data_ptr()
    with internals.without_subclass_functions():
        assert torch.ones(1).as_subclass(Loud).item() == 1


def test_storages_and_versions():
    x = torch.zeros(2, 3, 4, 5)
    users = internals.users_of_storage(x)
    view = x[0].add_(1)
    assert (internals.version_of(view), internals.users_of_storage(x)) == (1, users + 1)
    assert internals.has_storage(x) and not internals.has_storage(x.to_sparse())
    assert internals.suggest_memory_format(x.permute(0, 3, 1, 2)) == torch.channels_last
    assert internals.has_own_values(x) and not internals.has_own_values(x.cfloat().conj().imag)
    assert internals.attention_kernel_for(x, x, x) == SDPBackend.FLASH_ATTENTION.value
    assert internals.pytree.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_setting_data_calls_an_op_and_subclasses_have_a_key_of_their_own():
    plain, other = torch.ones(2), torch.zeros(2)
    with torch.profiler.profile() as profile:
        plain.data = other
    assert f"aten::{internals.DATA_SETTER_CHECK}" in [each.name for each in profile.events()]

    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    key = getattr(internals.DispatchKey, internals.SUBCLASSES_KEY)
    hollow = internals.hollow_tensor(Hollow, plain, plain.device)
    assert internals.keys_of(hollow).has(key) and not internals.keys_of(plain).has(key)


def test_plain_keys_hide_autograd_and_autocast():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"):
        with internals.with_plain_keys():
            product = x @ x
        assert (x @ x).dtype == torch.bfloat16
    assert product.dtype == torch.float32 and not product.requires_grad
    with internals.below_views():
        assert not (x * 2).requires_grad and x[0]._base is None


def test_torch_tensor_switches_python_dispatch_off():
    with torch.library._scoped_library("aten", "IMPL") as library:
        seen, stock = [], torch.library.get_kernel("aten::empty.memory_format", "CPU")

        def empty(keys, *args, **kwargs):
            seen.append(internals.is_python_dispatch_off())
            return stock.call_boxed(keys, *args, **kwargs)

        library.impl("empty.memory_format", empty, "CPU", with_keyset=True)
        torch.tensor([1.0]), torch.empty(1)
    assert seen == [True, False]


def test_the_modules_that_relay_a_call():
    def note_callers():
        seen.update(frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))

    seen = set()
    with Dispatched(note_callers), torch.device("cpu"):
        aten.zeros.default([1])
    assert seen.issuperset(internals.RELAYING_MODULES)


def test_lazy_signs():
    x = torch.tensor([1 + 2j])
    assert internals.with_lazy_signs_of(x.conj(), x.clone()).item() == 1 - 2j
    assert internals.with_lazy_signs_of(x.conj().imag, torch.ones(1)).item() == -1


def test_the_numbers_of_autograd_nodes():
    number, seen = internals.next_autograd_number(), []
    doubled = torch.ones(1, requires_grad=True) * 2
    doubled.register_hook(lambda _: seen.append(internals.running_autograd_node()))
    doubled.backward()
    assert [*map(internals.number_of, seen)] == [number] == [internals.next_autograd_number() - 1]
    assert internals.running_autograd_node() is None


def test_autograd():
    with torch.enable_grad():
        internals.set_grad_enabled(False)
        assert not torch.is_grad_enabled()
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert internals.innermost_pack_hook() is abs
    assert not internals.innermost_pack_hook()


def test_transforms():
    def body(x):
        assert internals.is_transforming() and internals.is_in_transform()
        assert internals.is_under_functorch()
        with internals.without_functorch():
            assert internals.functorch.get_unwrapped(x).shape == (3, 2)
        return x

    torch.vmap(body)(torch.ones(3, 2))
    assert not internals.is_faking_tensors()
    with torch._subclasses.FakeTensorMode():
        assert internals.is_faking_tensors()


def test_hiding_from_the_compiler():
    def hidden():
        return torch.compiler.is_dynamo_compiling()

    never = internals.never_compiled(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: (x + 1, never()), backend="eager")(torch.ones(1))[1] is False
    internals.hide_from_dynamo(hidden)
    assert torch.compile(hidden, backend="eager")() is False


def test_swapping_a_tensor_that_has_a_view():
    first, second = torch.zeros(2), torch.nn.Parameter(torch.ones(3))
    view = first[:1]
    internals.swap_tensors(first, second)
    assert type(first) is torch.nn.Parameter and first.tolist() == [1, 1, 1]
    assert second.add_(2)[0] == view.item() == 2


def test_the_leaf_that_gets_a_gradient():
    leaf, seen = torch.ones(1, requires_grad=True), []
    doubled = leaf * 2
    for each in (leaf, doubled):
        each.register_hook(lambda _: seen.append(internals.accumulating_leaf()))
    doubled.backward()
    assert seen[0] is None and seen[1] is leaf and internals.accumulating_leaf() is None


def test_compiled_writes_are_seen_before_they_happen(monkeypatch):
    monkeypatch.setattr(torch._C, "_increment_version", torch._C._increment_version)
    x, seen = torch.zeros(1), []
    add = torch.compile(lambda x: x.add_(1), backend="aot_eager")
    add(x)
    internals.watch_compiled_writes(lambda tensors: seen.extend(map(float, tensors)))
    add(x)
    assert seen == [1] and x == 2


def test_generators_are_told_apart():
    assert internals.generator_id(torch.Generator()) != internals.generator_id(
        torch.default_generator
    )


def test_shards():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group(
        "gloo", rank=0, world_size=1, store=torch.distributed.HashStore()
    )
    try:
        whole = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        other = internals.spread_like(internals.shard_of(whole).half() * 2, whole)
        assert (other.dtype, other.full_tensor().sum()) == (torch.half, 8)
    finally:
        torch.distributed.destroy_process_group()


def test_forward_mode_can_be_switched():
    assert not internals.is_in_forward_mode()
    with torch.autograd.forward_ad.dual_level():
        assert internals.is_in_forward_mode()
        x = torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))
        for is_on in (False, True):
            with internals.forward_mode(is_on):
                doubled = x * 2
            assert (torch.autograd.forward_ad.unpack_dual(doubled).tangent is not None) == is_on


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch does not tell it")
def test_the_largest_mps_buffer(mps):
    with simulated_mps.limits(max_buffer_bytes=12345):
        assert internals.largest_mps_buffer() == 12345


def test_export_asks_us_about_composite_ops():
    asked = run_python(
        """
        import torch
        from torch_tiled.internals import compiler
        library = torch.library.Library("aten", "IMPL")
        library.impl("softmax.int", lambda x, dim, dtype=None: x, "CPU")

        def op_in_program():
            program = torch.export.export(torch.nn.Softmax(0), (torch.ones(3),))
            print(list(program.run_decompositions().graph.nodes)[1].target)

        op_in_program()
        compiler.decompose_in_export(lambda op: op is torch.ops.aten.softmax.int)
        op_in_program()
        """
    )
    assert asked.stdout.split() == ["aten.softmax.int", "aten._softmax.default"]


def test_inductor_shows_its_kernels_and_obeys_the_mark(mps, monkeypatch):
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.utils import get_code

    def prepare(module, kernels):
        ((lengths, nodes),) = kernels()
        assert [*map(int, lengths)] == [3, 50] and len(nodes) == 2
        for node in nodes:
            node.meta[compiler.FALLBACK_MARK] = True
        assert not [*kernels()]

    inductor = importlib.import_module(compiler.INDUCTOR)
    monkeypatch.setattr(inductor, "GraphLowering", inductor.GraphLowering)
    monkeypatch.setitem(custom_backend_passes, "torch_tiled", None)
    compiler.join_inductor(key := Mock(return_value=str(uuid.uuid4())), prepare)
    x = torch.ones(3, 50, device=mps)
    code = "".join(get_code(torch.compile(lambda x: x.exp().sum(1)), x))
    assert "= torch.ops.aten.exp" in code and key.called


def test_a_backward_node_knows_the_shapes_of_its_gradients():
    x, y = torch.ones(3, 1, requires_grad=True), torch.ones(4, requires_grad=True)
    assert internals.gradient_shapes((x - y).grad_fn, "Add", "Sub") == [[3, 1], [4]]
    assert internals.gradient_shapes((x * y).grad_fn, "Add", "Sub") == []


def test_one_compiled_graph_serves_sizes_that_were_equal_at_first():
    graphs = []
    compiled = compiler.compiled_on_call(
        lambda x: [x.sum(1)], [torch.ones(2, 2)], lambda graph, _: graphs.append(graph) or graph
    )
    with compiler.with_unrelated_sizes():
        assert [len(compiled(torch.ones(rows, 5))[0]) for rows in (5, 7)] == [5, 7]
    assert len(graphs) == 1


@pytest.mark.toolchain
def test_an_exact_kernel_rounds_a_product_before_its_sum():
    x, y, z = torch.randn(3, 1000).unbind()
    compiled = compiler.compiled_on_call(
        lambda x, y, z: [x * y + z], [x, y, z], compiler.compile_exactly
    )
    assert torch.equal(compiled(x, y, z)[0], x * y + z)
