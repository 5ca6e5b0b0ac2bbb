"""What `bundle.json` and a probe mean. Nothing here changes a bundle or runs a graph."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
