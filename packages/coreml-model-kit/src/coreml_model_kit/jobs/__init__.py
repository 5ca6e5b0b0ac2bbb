"""What every build, verification, evaluation and benchmark does around a model's own part."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
