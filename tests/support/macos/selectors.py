"""Compares our declarations of Apple's API with what published macOS wheels say of it.

pyobjc records every method of a protocol with its types, and every constant. It records a method
of a class only where Python needs a hint, so the others must be selectors that torch itself sends.
"""

import ast
import json
import re
import sys
import zipfile

from ..toolchain import ROOT, cached, clang, run
from .cross_build import INCLUDE, sdk_version, zig_libc

_WHEELS = [
    "pyobjc-framework-Cocoa==13.1",
    "pyobjc-framework-Metal==13.1",
    "pyobjc-framework-MetalPerformanceShaders==12.2.2",
    "torch==2.13.0",
]
_FRAMEWORKS = ("Foundation", "Metal", "MetalPerformanceShaders")
# The kind of register that a type travels in. Signedness is not compared: pyobjc varies in it.
_KINDS_OF_C = {
    "void": "void",
    "bool": "bool",
    "unsigned int": "32 bits",
    "MPSDataType": "32 bits",
    **dict.fromkeys(("long", "unsigned long", "unsigned long long"), "64 bits"),
    **dict.fromkeys(("MTLGPUFamily", "MTLCommandBufferStatus"), "64 bits"),
}
_KINDS_OF_ENCODING = {"v": "void", "Z": "bool", "B": "bool", "i": "32 bits", "I": "32 bits"}
_KINDS_OF_ENCODING |= {"q": "64 bits", "Q": "64 bits", "@": "pointer", "^": "pointer"}


def disagreements(include=INCLUDE, sdk=15):
    """What is declared under `include` or in csrc/mps, and is not as the wheels have it."""
    known = json.loads((_evidence() / "evidence.json").read_text())
    declared = _declarations(include, sdk)
    assert len(declared) > 30, "the declarations were not found"
    return [problem for owner, node in declared if (problem := _judge(known, owner, node))]


def _judge(known, owner, node):
    name = node["name"]
    if node["kind"] == "EnumConstantDecl":
        value = next(each["value"] for each in _walk(node) if each["kind"] == "ConstantExpr")
        wanted = known["constants"].get(name)
        return None if value == wanted else f"{name} is {wanted}, not {value}"
    if node["kind"] == "FunctionDecl":
        return None if name in known["functions"] else f"there is no function {name}"
    is_protocol = owner["kind"] == "ObjCProtocolDecl"
    recorded_under = "NSObject" if is_protocol else owner.get("interface", owner)["name"]
    encodings = known["methods"].get(f"{recorded_under} {name}")
    if encodings is None:
        is_sent = not is_protocol and name in known["sent_by_torch"]
        return None if is_sent else f"{owner['name']} has no selector {name}"
    parameters = [each["type"] for each in node.get("inner", []) if each["kind"] == "ParmVarDecl"]
    types = {"retval": node["returnType"], **{str(i): t for i, t in enumerate(parameters, 2)}}
    for position, encoding in encodings.items():
        spelled = types[position].get("desugaredQualType", types[position]["qualType"])
        if _KINDS_OF_C.get(spelled, "pointer") != _KINDS_OF_ENCODING[encoding[0]]:
            return f"{name} has {spelled} where pyobjc has {encoding}"
    return None


def _declarations(include, sdk):
    """Each of our methods, constants and functions, with the declaration that holds it."""
    source = sdk_version(sdk) + '#include "mps/macos15.h"\n'
    mode = ["-x", "objective-c++", "-target", "arm64-apple-macos14", "-fobjc-arc", "-w"]
    folders = ["-nostdlibinc", "-isystem", zig_libc(), f"-I{include}", f"-I{ROOT / 'csrc'}"]
    dump = ["-fsyntax-only", "-Xclang", "-ast-dump=json"]
    tree = json.loads(run(clang(), *mode, *folders, *dump, "-", stdin=source))
    wanted = ("ObjCMethodDecl", "EnumConstantDecl", "FunctionDecl")
    return [
        (owner, node)
        for owner in tree["inner"]
        for node in owner.get("inner", [])
        if node.get("kind") in wanted and _is_ours(owner.get("name") or node["name"])
    ]


def _is_ours(name):
    return name.startswith(("NS", "MTL", "MPS", "TorchTiled")) and name != "NSObject"


def _walk(node):
    yield node
    for child in node.get("inner", []):
        yield from _walk(child)


def _evidence():
    def build(folder):
        platform = ["--platform", "macosx_14_0_arm64", "--python-version", "3.11"]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
        run(sys.executable, "-m", "pip", "download", *platform, *options, *_WHEELS)
        known = {"constants": {}, "functions": [], "methods": {}}
        for wheel in folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                _read_wheel(archive, known)
            wheel.unlink()
        (folder / "evidence.json").write_text(json.dumps(known))

    return cached("apple-api", _WHEELS, build)


def _read_wheel(archive, known):
    for name in archive.namelist():
        if name in (f"{framework}/_metadata.py" for framework in _FRAMEWORKS):
            _read_metadata(archive.read(name).decode(), known)
        elif name == "torch/lib/libtorch_cpu.dylib":
            binary = archive.read(name)
            header = binary.index(b"__objc_methname\0__TEXT")
            size = int.from_bytes(binary[header + 40 : header + 48], "little")
            start = int.from_bytes(binary[header + 48 : header + 52], "little")
            known["sent_by_torch"] = binary[start : start + size].decode().split("\0")


def _read_metadata(text, known):
    """Parses the module and never runs it."""
    known["constants"] |= dict(re.findall(r"\$(\w+)@(-?\d+)(?=\$)", text))
    known["functions"] += re.findall(r'"(\w+)": \(\s*b"', text)
    for call in ast.walk(ast.parse(text)):
        if not (isinstance(call, ast.Call) and getattr(call.func, "id", None) == "r"):
            continue
        try:
            owner, selector, hints = map(ast.literal_eval, call.args)
        except ValueError:  # Its types depend on the word size.
            continue
        values = {"retval": hints.get("retval", {}), **hints.get("arguments", {})}
        types = {str(position): v["type"] for position, v in values.items() if "type" in v}
        known["methods"][f"{owner.decode()} {selector.decode()}"] = {
            position: type_.decode() if isinstance(type_, bytes) else type_
            for position, type_ in types.items()
        }
