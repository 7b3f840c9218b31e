"""Data split by client: sources, splits, partitioners and the standard data sets."""

import lazy_loader

from tff_lite.missing_names import advise_in_module

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
advise_in_module(__name__)
