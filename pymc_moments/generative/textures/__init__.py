"""Texture statistics, in NumPy or JAX, and the synthesis of signals that have them."""
