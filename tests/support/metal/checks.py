"""What can be said of Metal source without running it."""

import re
from pathlib import Path

from ..toolchain import clang, run
from .signatures import buffers_of, kernels_in, without_directives

INCLUDE = Path(__file__).parent / "include"

_GRID_ATTRIBUTES = {
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
}
_SCALAR_ATTRIBUTES = {
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "thread_index_in_simdgroup",
    "thread_index_in_threadgroup",
    "threads_per_simdgroup",
}
_MAX_BUFFERS = 31
_TYPE = r"(?:u?(?:char|short|int|long)|float|half)[234]?|bfloat|bool|void|\w+_t|atomic_u?int"
# Functions and types of Metal's that the stand-in lacks, and that a kernel's author might choose.
_LIBRARY_NAMES = (
    "all any array cross distance distance_squared extract_bits fract insert_bits length "
    "length_squared matrix median3 mix normalize reflect reverse_bits rotate sampler saturate "
    "smoothstep step transpose vec access address bias coord filter level"
)
_TAKEN = "|".join(_LIBRARY_NAMES.split())
_FORBIDDEN = {
    r"\b(?:vertex|fragment|object_data|ray_data)\b": "Metal reserves this word",
    rf"\bstruct\s+(?:{_TAKEN})\b|\b\w+\s+(?:{_TAKEN})\s*\([^;{{}}]*\)\s*\{{": "Metal has this name",
    r"\bdouble\b|\blong\s+long\b": "Metal has no such type",
    r"\b(?:goto|new|delete|try|throw|virtual)\b": "Metal has no such keyword",
    r"[=(,]\s*\[[&=]?\]\s*[({]": "lambdas need macOS 15",
    r"\bthreadgroup\s+atomic(?:_float|<float>)": "float atomics work on device memory only",
    r"\bthreadgroup\s[^;*&(){}]*=": "threadgroup variables cannot have initializers",
}


class MetalSourceError(SyntaxError):
    """Apple's compiler would refuse this source, or it is riskier than we allow."""


def preprocess(source):
    """The source with its own macros expanded, and Metal's keywords as they were."""
    if not source.isascii():
        raise MetalSourceError("torch hands Metal its source as ASCII")
    source = re.sub(r"#include <metal_\w+>", "", source)
    flags = ["-E", "-nostdinc", "-undef", "-D__METAL_VERSION__=310"]
    return run(clang(), "-x", "c++", *flags, "-", stdin=source)


def check_text(text):
    """Catches in preprocessed source what neither of Clang's modes would."""
    code = without_directives(text)
    types = "|".join([_TYPE, *re.findall(r"\b(?:struct|typename)\s+(\w+)", code)])
    bare_pointer = rf"[(,;{{}}<]\s*(?:const\s+)?(?:{types})\s*(?:const\s*)?[*&]"
    for pattern, reason in {**_FORBIDDEN, bare_pointer: "this needs an address space"}.items():
        if match := re.search(pattern, code):
            raise MetalSourceError(f"{reason}: {' '.join(match[0].split())!r}")
    kernels = kernels_in(text)
    if not kernels or len(kernels) != len(re.findall(r"\bkernel\b", code)):
        raise MetalSourceError("write each kernel as `kernel void name(...) {`, with its own name")
    for name, parameters in kernels.items():
        _check_signature(name, parameters)


def check_address_spaces(text):
    mode = ["-x", "clcpp", "-cl-std=clc++2021", "-target", "spir64", "-cl-no-stdinc"]
    # Without the generic address space no const struct could be copied. check_text finds the
    # pointers that it lets through.
    extensions = ["-Xclang", "-cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space"]
    extensions += ["-Xclang", "-cl-ext=+__cl_clang_non_portable_kernel_param_types"]
    flags = ["-fsyntax-only", "-w", "-include", INCLUDE / "metal_stdlib"]
    run(clang(), *mode, *extensions, *flags, "-", stdin=text)


def _check_signature(name, parameters):
    buffers = buffers_of(parameters)
    if len(buffers) > _MAX_BUFFERS or any(p.attribute for p in buffers):
        raise MetalSourceError(f"{name}: take at most {_MAX_BUFFERS} buffers, and number none")
    for p in parameters:
        if p.is_buffer and not {"device", "constant"} & set(p.type.split()):
            raise MetalSourceError(f"{name}: {p.name} must be in device or constant memory")
        if not p.is_buffer and p.attribute not in _GRID_ATTRIBUTES | _SCALAR_ATTRIBUTES:
            raise MetalSourceError(f"{name}: unknown attribute [[{p.attribute}]] on {p.name}")
        if not p.is_buffer and not re.fullmatch(r"(const )?u(int|short)[23]?", p.type):
            raise MetalSourceError(f"{name}: {p.name} must be uint or ushort, or a vector of them")
    widths = {re.sub(r"\D", "", p.type) for p in parameters if p.attribute in _GRID_ATTRIBUTES}
    if len(widths) > 1:
        raise MetalSourceError(f"{name}: grid attributes must all have the same number of axes")
