"""Tell HETDEX's faint Lyman-alpha emitters from noise.

The public names are listed in ``__init__.pyi``, where editors and type checkers find them too. Each is
imported when it is first used, so that ``import hetdex_cnn`` loads neither numpy nor torch.
"""

import lazy_loader

from hetdex_cnn.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
