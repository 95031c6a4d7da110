"""Fit PyMC models by matching statistics of the data."""

import lazy_loader

from pymc_moments.generative.extra import allow_missing_extra
from pymc_moments.steps import automatic

# The public names are listed in __init__.pyi. Loading them all now would take seconds.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = allow_missing_extra(_load)

automatic.register()
