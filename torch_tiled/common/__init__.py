"""Small helpers that any layer may use."""
