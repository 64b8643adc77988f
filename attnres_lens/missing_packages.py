"""Turns a failed import of ours into a message with the command that mends it.

The light install has all of the code and few of its dependencies. Modules import what they need in the ordinary way,
at the top or inside a function, and none of them has to check for it.
"""

import inspect
import sys
import traceback
from typing import Any

from attnres_lens.errors import MissingPackageError

#: What the light install leaves out: each module's name, and what to ask pip for.
OF_THE_WHOLE_INSTALL = {
    "PIL": "pillow>=10.1",
    "plotly": "plotly>=7.0",
    "pydantic": "pydantic>=2.10",
    "safetensors": "safetensors>=0.6",
    "scipy": "scipy>=1.14",
    "streamlit": "streamlit>=1.69",
    "tqdm": "tqdm>=4.66",
    "transformer_lens": "transformer-lens>=4.0,<5",
    "transformers": "transformers>=5.0,<6",
    "tyro": "tyro>=1.0",
}
#: What the whole install leaves out too.
OPTIONAL = {"lm_eval": "lm-eval>=0.4.13,<0.5", "tensorboard": "tensorboard", "wandb": "wandb"}


class MissingPackageFinder:
    """The last of Python's finders, which is asked only about a module that no other has found."""

    def find_spec(self, name: str, *_: Any) -> None:
        """Raise if our own code is importing a package of the tables. Anybody else's import goes on as usual."""
        requirement = OF_THE_WHOLE_INSTALL.get(name) or OPTIONAL.get(name)
        if requirement is None or _importing_package() != __package__:
            return
        message = f'This part of attnres-lens needs {name}, which is not installed. Run: pip install "{requirement}"'
        if name in OF_THE_WHOLE_INSTALL:
            message += "\nFor all parts at once, run this in a clone of attnres-lens: pip install ."
        raise MissingPackageError(message, name=name)


def register() -> None:
    """Add the finder to this process."""
    sys.meta_path.append(MissingPackageFinder())


def _importing_package() -> str:
    """Return the top-level package whose `import` statement is running, or "importlib" if that is only searching."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module != __name__ and not module.startswith(("importlib._bootstrap", "_frozen_importlib")):
            return (frame.f_globals.get("__package__") or "").partition(".")[0]
    return ""
