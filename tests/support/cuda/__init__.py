"""Plays NVIDIA's driver, so that our CUDA path runs on a machine without a GPU.

The real `cuda.bindings` and the real NVRTC are used. The binding finds a `libcuda.so.1` whose
functions are those of `Driver`, which runs the CUDA form of each source on the CPU. Tensors are
those of the simulated device, whose memory is the host's. No machine code of NVIDIA's runs here.
"""

from .driver import Driver, standing_in

__all__ = ["Driver", "standing_in"]
