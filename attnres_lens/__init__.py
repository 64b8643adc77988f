"""See how a transformer mixes information across depth.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so importing this package does
not import torch.
"""

import lazy_loader

from attnres_lens import jupyter, missing_packages

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

jupyter.register()
missing_packages.register()
