"""How a trace departs from the user's own pass, and which departure to give up when the model objects to it."""

import re
import traceback
from dataclasses import dataclass, replace

import torch
from torch import nn

from attnres_lens.errors import LensError
from attnres_lens.hooks.core.calls import Call

_ABOUT_DTYPE = re.compile(r"dtype|data type|scalar ?type|precision|half|(float|fp|bf)(8|16|32)|same type", re.I)
_ABOUT_LAYOUT = re.compile(r"contiguous|stride|single memory location", re.I)
_ABOUT_SIZE = re.compile(r"size|shape|len\b|length|dimension|divisible|multiple|batch|token|\b\d+\b", re.I)


class SavedTensorWanted(RuntimeError):
    """The model runs a backward pass inside its forward pass, and the trace has saved nothing for it."""


@dataclass(frozen=True)
class TraceSettings:
    """The defaults are the cheapest and most exact way to trace."""

    calls: tuple[Call, ...]
    """The first is traced. The others are closer to the user's input."""
    upcast: bool = True
    """Trace in float32, without autocast. Half precision leaves only a thin margin between right and wrong."""
    half_classes: frozenset[type[nn.Module]] = frozenset()
    """Modules of these classes run under autocast all the same, since they have a kernel that needs it."""
    contiguous: bool = False
    """The rows of the largest stand-in matrices do not overlap."""
    saves_tensors: bool = False
    """Autograd keeps what a backward pass needs."""

    def after(self, error: Exception, model: nn.Module) -> "TraceSettings | None":
        """Return the settings to try next, or None if nothing that the trace has changed can explain the error."""
        if isinstance(error, SavedTensorWanted):
            return replace(self, saves_tensors=True)
        if isinstance(error, LensError | torch.OutOfMemoryError):
            return None
        complaint = _complaint(error)
        if self.upcast and _ABOUT_DTYPE.search(complaint):
            failed_class = _repeated_class_that_raised(error, model)
            if failed_class is None or failed_class in self.half_classes:
                return replace(self, upcast=False, half_classes=frozenset())
            return replace(self, half_classes=self.half_classes | {failed_class})
        if not self.contiguous and _ABOUT_LAYOUT.search(complaint):
            return replace(self, contiguous=True)
        may_be_size = isinstance(error, AssertionError | IndexError) or _ABOUT_SIZE.search(complaint)
        if len(self.calls) > 1 and may_be_size:
            return replace(self, calls=self.calls[1:])
        return None


def _complaint(error: Exception) -> str:
    """Return the error's message. An `assert` often has none, so its condition counts too."""
    if not isinstance(error, AssertionError):
        return str(error)
    return f"{error} {traceback.extract_tb(error.__traceback__)[-1].line}"


def _repeated_class_that_raised(error: Exception, model: nn.Module) -> type[nn.Module] | None:
    """Return the class of the innermost module that was running, if the model has several, as it has of a sublayer."""
    modules = {id(module): module for module in model.modules()}
    selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    running = [type(modules[id(owner)]) for owner in selves if id(owner) in modules]
    if not running:
        return None
    n_instances = sum(type(module) is running[-1] for module in modules.values())
    return running[-1] if n_instances > 1 else None
