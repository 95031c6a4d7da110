"""Fit PyMC models by matching statistics of the data."""

import lazy_loader

from pymc_moments.steps import automatic

# The public names are listed in __init__.pyi. Loading them all now would take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

automatic.register()
