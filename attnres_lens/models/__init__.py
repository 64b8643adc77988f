"""One PreNorm decoder, with a choice of residual scheme.

The public names are listed in `__init__.pyi`, and are imported on first use. The command line can therefore read
`ModelConfig` without waiting for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
