"""Torch's version and its private interfaces, in one place, since any release may change them."""

import operator
import re
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

Version = tuple[int, ...]
Schema = torch.FunctionSchema

# A nightly counts as the release that it leads to.
TORCH_VERSION: Version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

TORCH_LIBRARY = torch._C.__file__  # Its handle finds the symbols of every library of torch.

# Where a call meets `torch.func`, which takes a composite op apart before any device sees it.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"

# The one op that `tensor.data = other` calls, and a key above autograd that subclasses have and
# plain tensors lack.
DATA_SETTER_CHECK = "_has_compatible_shallow_copy_type"
SUBCLASSES_KEY = "PythonTLSSnapshot"

# Their Python frames only pass a call on: from an op, and under `torch.device(...)`.
RELAYING_MODULES = ("torch._ops", "torch.utils._device")

# For tensor subclasses: an instance with no memory, a context in which their `__torch_function__`
# sees no call, a `__torch_function__` that is never called, and a way to share another's storage.
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_storage = torch._functionalize_unsafe_set

# For dispatch modes. These are built-in functions, which are quick and which Ctrl-C cannot split.
DispatchKey: Any = torch._C.DispatchKey
BELOW_MODES = torch._C._dispatch_keyset_full_after(DispatchKey.Python)
keys_of = torch._C._dispatch_keys
exclude_key = torch._C._dispatch_tls_set_dispatch_key_excluded
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
pop_dispatch_mode = torch._C._pop_torch_dispatch_stack
as_above_the_mode = torch._C._RestorePythonTLSSnapshot  # type: ignore[attr-defined]
without_autocast = torch._C._DisableAutocast
set_grad_enabled = torch._C._set_grad_enabled

running_autograd_node = torch._C._current_autograd_node  # None outside a backward pass.
next_autograd_number = torch.autograd._get_sequence_nr

functorch = torch._C._functorch  # Takes apart the tensors that `torch.func` has wrapped.
is_under_functorch = torch._C._are_functorch_transforms_active
without_functorch = torch._C._DisableFuncTorch
forward_mode = forward_ad._set_fwd_grad_enabled  # A context, as `set_grad_enabled` is for backward.
never_compiled = torch._disable_dynamo  # As torch.compiler.disable, but it imports nothing yet.


def find_op(overload: str) -> OpOverload:
    """The aten op with a name such as "bmm" or "bmm.out"."""
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def name_of(op: OpOverload) -> str:
    """The inverse of `find_op`."""
    return op.name().removeprefix("aten::")


def schema_of(op: OpOverload) -> Schema:
    return op._schema


def overloads_with_kernel(key: str) -> list[str]:
    """The aten ops that have a kernel of their own at a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def is_view(overload: str) -> bool:
    aliases = [each.alias_info for each in schema_of(find_op(overload)).returns]
    return any(alias and not alias.is_write for alias in aliases)


def has_kernel(op: OpOverload, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def takes_numbers_as_tensors(op: OpOverload) -> bool:
    return torch._C._should_allow_numbers_as_tensors(op._opname)


def entry_of(op: OpOverload) -> Callable[..., Any]:
    """Calling it is calling the op, without a Python frame."""
    return op._op


def storage_id(storage: torch.UntypedStorage) -> int:
    """Unlike an address, it is also unique for meta tensors."""
    return storage._cdata


def generator_id(generator: Any) -> int:
    """An op may get a new Python object for the same generator."""
    return generator._cdata


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """As `torch.compiler.disable`, without importing the compiler or slowing each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that has views or weak references."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def accumulating_leaf() -> torch.Tensor | None:
    """The tensor to whose `grad` this thread's backward pass is adding, if any."""
    node: Any = torch._C._current_autograd_node()
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def watch_compiled_writes(note: Callable[[list[torch.Tensor]], None]) -> None:
    """Generated code calls no op to write its inputs. Torch first raises their versions."""
    increment = torch._C._increment_version

    def noting(tensors: Any) -> None:
        note(tensors := list(tensors))
        increment(tensors)

    torch._C._increment_version = noting


def shard_of(whole: Any) -> Any:
    """As `DTensor.to_local`, without the step that autograd records."""
    return whole._local_tensor


def spread_like(shard: torch.Tensor, like: Any) -> torch.Tensor:
    """As `DTensor.from_local`, which would also move the shard to the mesh's device at once."""
    meta = like._spec.tensor_meta._replace(dtype=shard.dtype)
    return type(like)(shard, like._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own way to compute an op from simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def suggest_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """As torch's kernels choose it. Its Python function of this name differs in 2.10."""
    form = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    is_like = form and torch.ops.aten.is_strides_like_format(tensor, form)
    return form if form and is_like else torch.contiguous_format


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def innermost_pack_hook() -> Any:
    """That of this thread's innermost `saved_tensors_hooks`, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def is_faking_tensors() -> bool:
    """Whether this thread's tensors are a tracer's stand-ins."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def without_function_modes() -> Any:
    """A context in which no `__torch_function__` sees the calls."""
    return torch._C.DisableTorchFunction()


class DispatchWatcher(TorchDispatchMode):
    """A dispatch mode whose first use does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def hollow_tensor(kind: type[torch.Tensor], like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass, with the geometry and dtype of `like` and no memory."""
    geometry = like.shape, like.stride(), like.storage_offset()
    tensor = torch.Tensor._make_wrapper_subclass(kind, *geometry, dtype=like.dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # C++ would otherwise get a null pointer.
    return tensor


def version_of(tensor: torch.Tensor) -> int:
    """It grows when the tensor, or a view of it, is written."""
    return tensor._version


def users_of_storage(tensor: torch.Tensor) -> int:
    """It grows with each live view of the tensor."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def is_transforming() -> bool:
    """Whether `torch.func`, forward-mode autograd or a tracer is at work on this thread."""
    return is_in_transform() or torch._C._get_tracing_state() is not None or is_faking_tensors()


def run_kernel(op: OpOverload, key: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the kernel that an op has at this very key. Torch crashes if there is none."""
    return op._op_dk(getattr(torch.DispatchKey, key), *args, **kwargs)


def backward_under_function_modes(
    root: torch.Tensor, gradient: Any, retain_graph: bool | None, create_graph: bool, inputs: Any
) -> None:
    """As `Tensor.backward`, which a mode can only call after it has stepped aside."""
    gradients = torch.autograd._make_grads((root,), (gradient,), is_grads_batched=False)
    leaves = (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs or ())
    retain_graph = create_graph if retain_graph is None else retain_graph
    torch.autograd.graph._engine_run_backward(
        (root,), gradients, retain_graph, create_graph, leaves, True, accumulate_grad=True
    )


def below_autograd() -> Any:
    """A context in which calls skip autograd's kernels, and so a dispatch mode sees them whole."""
    return torch._C._AutoDispatchBelowAutograd()


def below_views() -> Any:
    """As `below_autograd`, and neither views nor writes are noted."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def _keys(*names: str) -> Any:
    sets = [torch._C.DispatchKeySet(getattr(DispatchKey, name)) for name in names]
    return reduce(operator.or_, sets)


_PLAIN_KEYS = (
    _keys("BackendSelect"),
    _keys("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
    | _keys("AutocastCPU", "AutocastCUDA", "AutocastMPS"),
)


def with_plain_keys() -> Any:
    """A context below autograd and autocast, whatever the caller had switched on or off."""
    return torch._C._ForceDispatchKeyGuard(*_PLAIN_KEYS)


def is_python_dispatch_off() -> bool:
    """As within `torch.tensor`, which then fills the memory of an `empty`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)


def with_lazy_signs_of(like: torch.Tensor, tensor: torch.Tensor) -> Any:
    """Makes `tensor` a conjugate or negated view if `like` is one."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


def set_geometry(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Gives a subclass's instance the storage, sizes and strides of `like`, behind its back."""
    share_storage(tensor, like)
    with torch._C._DisableTorchDispatch(), below_views():
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def gradient_shapes(node: Any, *kinds: str) -> list[list[int]]:
    """Those that a node of autograd must give, if it is the backward of one of these ops."""
    if node is None or node.name().partition("Backward")[0] not in kinds:
        return []
    return [[*each._input_metadata[place].shape] for each, place in node.next_functions if each]


def number_of(node: Any) -> int:
    """Each thread numbers the nodes that it records in turn."""
    return node._sequence_nr()


def without_dispatch_modes() -> Any:
    """A context in which no `TorchDispatchMode` sees the calls."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_in_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work on this thread."""
    return torch._C._are_functorch_transforms_active() or is_in_forward_mode()


def is_in_forward_mode() -> bool:
    """Whether a level of dual tensors is open, as it also is within `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a mode, a tracer or the profiler expects to see this thread's operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def has_own_values(tensor: torch.Tensor) -> bool:
    """False for a meta tensor, and for one that the dispatcher would first fill in or negate."""
    return not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())


def function_mode_switches(mode: TorchFunctionMode) -> list[tuple[Any, Any]]:
    """Pairs of built-in functions that enter and leave the mode, and which Ctrl-C cannot split.

    Within `without_function_modes`, it alone sees the calls.
    """
    push, pop = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack
    if not torch._C._is_torch_function_all_disabled():
        return [(partial(push, mode), pop)]
    blind = torch.overrides._get_current_function_mode_stack()[::-1]
    enabled = torch._C._EnableTorchFunction()
    return [
        *((pop, partial(push, each)) for each in blind),
        (enabled.__enter__, partial(enabled.__exit__, None, None, None)),
        (partial(push, mode), pop),
    ]


def cuda_stream(index: int) -> int:
    """The handle of a GPU's current stream, in a tenth of the time of `current_stream`."""
    return torch._C._cuda_getCurrentRawStream(index)


def can_compile_metal() -> bool:
    return hasattr(torch._C, "_mps_compileShader")


def largest_mps_buffer() -> int | None:
    """In bytes. Torch tells it from 2.13."""
    return getattr(torch._C, "_mps_maxBufferLength", lambda: None)()


def attention_kernel_for(*arguments: Any, **options: Any) -> int:
    """The value of the `SDPBackend` that `scaled_dot_product_attention` would use."""
    return torch._fused_sdp_choice(*arguments, **options)
