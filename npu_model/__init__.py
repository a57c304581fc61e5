"""A model of Ascend NPUs that runs, times and checks tile programs. No chip is needed.

`__init__.pyi` lists the exports. Each is imported on first use, so that importing the package
does not load jax.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
