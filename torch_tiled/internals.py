"""Torch's version and its private interfaces, in one place, since any release may change them."""

import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Version = tuple[int, ...]
Schema = torch.FunctionSchema

# A nightly counts as the release that it leads to.
TORCH_VERSION: Version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# Where a call meets `torch.func`, which takes a composite op apart before any device sees it.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"

# For tensor subclasses: an instance with no memory, a context in which their `__torch_function__`
# sees no call, a `__torch_function__` that is never called, and a way to share another's storage.
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
share_storage = torch._functionalize_unsafe_set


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


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """Torch's own way to compute an op from simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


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
    return torch.Tensor._make_wrapper_subclass(kind, *geometry, dtype=like.dtype, device=device)


def version_of(tensor: torch.Tensor) -> int:
    """It grows when the tensor, or a view of it, is written."""
    return tensor._version


def users_of_storage(tensor: torch.Tensor) -> int:
    """It grows with each live view of the tensor."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    return torch._lazy_clone(tensor)


def is_transforming() -> bool:
    """Whether `torch.func`, forward-mode autograd or a tracer is at work on this thread."""
    return is_in_transform() or torch._C._get_tracing_state() is not None or is_faking_tensors()


def open_checkpoints() -> list[tuple[Any, str]]:
    """For each `checkpoint` whose forward this thread is in: where it keeps what it will rerun."""
    found: list[tuple[Any, str]] = []
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            if frame.f_code.co_name == "forward":
                found.append((frame.f_locals["ctx"], "run_function"))
            elif "gen" in frame.f_locals:  # The name of its function varies with the version.
                found.append((frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"))
    return found


def keeping_version(tensor: torch.Tensor) -> Any:
    """A context in which no write to the tensor is counted."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def outside_transforms() -> Any:
    """A context in which `torch.func` sees nothing."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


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


def without_dispatch_modes() -> Any:
    """A context in which no `TorchDispatchMode` sees the calls."""
    return torch.utils._python_dispatch._disable_current_modes()


def is_in_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work on this thread."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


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


def are_function_modes_off() -> bool:
    """As they are within `without_function_modes`."""
    return torch._C._is_torch_function_all_disabled()


def function_mode_switch(mode: TorchFunctionMode) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Built-in functions that enter and leave the mode, so that Ctrl-C cannot come between."""
    push = torch._C._push_on_torch_function_stack
    return partial(push, mode), torch._C._pop_torch_function_stack


def can_compile_metal() -> bool:
    return hasattr(torch._C, "_mps_compileShader")


def attention_kernel_for(*arguments: Any, **options: Any) -> int:
    """The value of the `SDPBackend` that `scaled_dot_product_attention` would use."""
    return torch._fused_sdp_choice(*arguments, **options)
