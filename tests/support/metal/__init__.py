"""Runs unchanged Metal source on the CPU, under ASan and UBSan.

`compile_shader` stands in for torch's. It checks the text and the address spaces of each source,
compiles it against include/metal_stdlib, and launches kernels in a worker process, where each
argument has memory of its own and each thread is a fiber. It is not Apple's compiler or GPU.
"""

from .checks import MetalSourceError
from .library import compile_shader, launches
from .worker import KernelFault

__all__ = ["KernelFault", "MetalSourceError", "compile_shader", "launches"]
