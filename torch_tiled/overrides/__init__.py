"""The patch: stock torch ops that hand their unsafe calls to the tiled ones."""
