"""What only Apple GPUs have: the Objective-C++ product."""
