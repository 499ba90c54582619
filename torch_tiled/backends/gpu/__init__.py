"""Launchers of the kernels that Metal and CUDA share, and the guards of every native GPU route."""
