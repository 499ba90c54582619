"""Plain torch ops on one tile: any device, and the reference for the other backends."""
