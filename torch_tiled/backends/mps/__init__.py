"""Routes for Apple GPUs: an Objective-C++ product, and Metal kernels."""
