"""The method of moments for PyMC's distributions."""
