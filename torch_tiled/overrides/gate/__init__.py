"""The native check: a small library that links libtorch, built once for each torch and cached."""
