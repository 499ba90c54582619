"""Jobs for the CPU, mostly for the SIMD kernels in csrc/cpu."""
