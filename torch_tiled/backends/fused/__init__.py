"""Fused kernels that torch itself ships, on one tile at a time."""
