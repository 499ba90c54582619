"""Compiles Metal source for the CPU, under ASan and UBSan."""

import functools
import re
from pathlib import Path

from ..toolchain import cached, clang, run
from .checks import INCLUDE, check_address_spaces, check_text, preprocess
from .signatures import buffers_of, kernels_in

_HERE = Path(__file__).parent
_SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow"
_KERNEL_FLAGS = [
    *("-std=c++17", "-O1", "-gline-tables-only", "-fPIC", "-shared", "-fno-exceptions"),
    *("-Wno-unknown-attributes", "-Wno-unused-value", "-fno-sanitize-recover=all", _SANITIZERS),
    # As in Metal, 1.0 is a float, and a product and a sum are fused unless a pragma forbids it.
    *("-Xclang", "-cl-single-precision-constant", "-Xclang", "-ffp-contract=fast-honor-pragmas"),
    *("-mfma", "-mf16c", "-Wno-pass-failed"),
    *("-fno-strict-aliasing", "-fno-math-errno"),
]
_THREADGROUP_DECLARATION = re.compile(
    r"\bthreadgroup\s+([\w:<>]+)\s+((?:\w+(?:\[[^;]*?\])*,?\s*)+);"
)


@functools.cache
def build_worker():
    sources = [_HERE / "worker.cpp", _HERE / "scheduler.cpp"]

    def build(folder):
        # Only kernels are instrumented. The worker brings the sanitizers' runtime.
        run(clang(), "-std=c++17", "-O2", "-c", *sources, cwd=folder)
        objects = [f"{source.stem}.o" for source in sources]
        run(clang(), _SANITIZERS, "-rdynamic", *objects, "-ldl", "-o", "worker", cwd=folder)

    return cached("metal-worker", [*sources, INCLUDE / "scheduler.h"], build) / "worker"


def build_library(source):
    """Checks and compiles the source. Returns the shared library and the kernels' signatures."""

    def build(folder):
        text = preprocess(source)
        check_text(text)
        check_address_spaces(text)
        (folder / "source.metal").write_text(text)
        entries = [_entry(name, parameters) for name, parameters in kernels_in(text).items()]
        program = "\n".join([_THREADGROUP_DECLARATION.sub(_shared_by_fibers, text), *entries])
        program = program.replace("#pragma METAL fp", "#pragma clang fp")
        headers = ["-include", INCLUDE / "metal_stdlib", "-include", INCLUDE / "entry.h"]
        output = ["-o", folder / "kernels.so"]
        run(clang(), *_KERNEL_FLAGS, *headers, *output, "-x", "c++", "-", stdin=program)

    tools = [_HERE / name for name in ("build.py", "checks.py", "signatures.py")]
    folder = cached("metal", [source, *tools, *sorted(INCLUDE.iterdir())], build)
    return folder / "kernels.so", kernels_in((folder / "source.metal").read_text())


def _shared_by_fibers(declaration):
    type_, variables = declaration.groups()
    names = re.findall(r"\w+", re.sub(r"\[.*?\]", "", variables, flags=re.DOTALL))
    calls = [f"stand_in::declare_threadgroup(&{name}, sizeof {name});" for name in names]
    return f"static {type_} {variables}; {' '.join(calls)}"


def _entry(name, parameters):
    buffers = buffers_of(parameters)
    arguments = ", ".join(_argument(parameter, buffers) for parameter in parameters)
    elements = "".join(f"stand_in::element<{buffer.type[:-1]}>(), " for buffer in buffers)
    return f"""
extern "C" void run_{name}(void* const* buffers_, const stand_in::Position& position_) {{
  ::{name}({arguments});
}}
extern "C" stand_in::Element element_of_{name}(int index) {{
  const stand_in::Element elements[] = {{{elements}{{}}}};
  return elements[index];
}}"""


def _argument(parameter, buffers):
    if not parameter.is_buffer:
        type_ = parameter.type.removeprefix("const ")
        return f"stand_in::attribute<{type_}>(position_.{parameter.attribute})"
    pointer = f"static_cast<{parameter.type[:-1]}*>(buffers_[{buffers.index(parameter)}])"
    return pointer if parameter.type.endswith("*") else f"*{pointer}"
