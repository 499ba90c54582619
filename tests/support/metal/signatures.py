"""Reads the kernels' signatures from preprocessed Metal."""

import re
from dataclasses import dataclass

_KERNEL = re.compile(r"\bkernel\s+void\s+(\w+)\s*\(([^{;]*)\)\s*\{")
_PARAMETER = re.compile(r"(.*?)(\w+)\s*(?:\[\[\s*(.*?)\s*\]\])?", re.DOTALL)


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    attribute: str

    @property
    def is_buffer(self):
        return self.type.endswith(("*", "&"))

    @property
    def is_constant(self):
        return "constant" in self.type.split()


def without_directives(text):
    return re.sub(r"^\s*#.*$", "", text, flags=re.MULTILINE)


def kernels_in(text):
    """Each kernel's parameters, by its name."""
    return {
        name: [_parameter(declaration) for declaration in declarations.split(",")]
        for name, declarations in _KERNEL.findall(without_directives(text))
    }


def buffers_of(parameters):
    """Metal numbers them in the order in which they are declared."""
    return [p for p in parameters if p.is_buffer]


def _parameter(declaration):
    type_, name, attribute = _PARAMETER.fullmatch(declaration.strip()).groups("")
    return Parameter(" ".join(type_.split()), name, attribute)
