"""Launchers of the kernels that Metal and CUDA share, and the checks of every native GPU route."""
