"""Kernels. Each family describes its work as a `Job`, once for each route that it has."""
