"""Array mathematics that knows nothing of PyMC models."""
