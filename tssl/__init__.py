"""tssl learns self-supervised video representations from a cache of frame tokens.

The public names are in `__init__.pyi`. Each is imported on first use, so that `import tssl` is quick.
"""

import lazy_loader

from tssl._core.limits import share_cores

share_cores()
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
