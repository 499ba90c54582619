"""The public ops: argument checks, autograd, registration with torch, and choice of route."""
