"""The contract between a folder of Core ML packages and the app that downloads it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
