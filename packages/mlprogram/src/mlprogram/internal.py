"""What the sibling packages use beyond the public names, listed in the stub. It is not stable."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__package__, __file__)
