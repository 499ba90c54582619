"""PyTorch ops that are too big for the device, tiled under its limits and a memory budget."""
