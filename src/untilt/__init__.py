"""Find where a model carries a bias, remove it with a small edit, and prove the result on held-out data."""

import lazy_loader

# The public names are listed in __init__.pyi, and imported on first use, so that `edit --help` waits for none.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
