"""See how a transformer mixes information across depth. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from attnres_lens import jupyter, lazy
from attnres_lens.errors import (
    InputError,
    LensError,
    LensWarning,
    NotFoundError,
    OccupiedError,
    StoreError,
    WiringError,
)

if TYPE_CHECKING:
    from attnres_lens import analysis, models, plot, reporting, studies
    from attnres_lens.hooks.ablation.ablating import ablate
    from attnres_lens.hooks.audit.checks import audit
    from attnres_lens.hooks.audit.report import Audit, Departure
    from attnres_lens.hooks.capture import capture, find_wiring
    from attnres_lens.hooks.core.wiring import Reader, Source, Wiring
    from attnres_lens.hooks.recording.lightning_callback import LightningCallback
    from attnres_lens.hooks.recording.recorder import Recorder
    from attnres_lens.hooks.recording.trainer_callback import TrainerCallback
    from attnres_lens.loading import load_model
    from attnres_lens.retrofitting.handle import Retrofit, retrofit
    from attnres_lens.series import capture_checkpoints
    from attnres_lens.store import open_run, open_runs, save_ablation, save_run

__version__ = "0.1.0"
__all__ = [
    "Audit",
    "Departure",
    "InputError",
    "LensError",
    "LensWarning",
    "LightningCallback",
    "NotFoundError",
    "OccupiedError",
    "Reader",
    "Recorder",
    "Retrofit",
    "Source",
    "StoreError",
    "TrainerCallback",
    "Wiring",
    "WiringError",
    "ablate",
    "analysis",
    "audit",
    "capture",
    "capture_checkpoints",
    "find_wiring",
    "load_model",
    "models",
    "open_run",
    "open_runs",
    "plot",
    "reporting",
    "retrofit",
    "save_ablation",
    "save_run",
    "studies",
]

__getattr__ = lazy.exports(
    __name__,
    {
        "Audit": ".hooks.audit.report",
        "Departure": ".hooks.audit.report",
        "LightningCallback": ".hooks.recording.lightning_callback",
        "Reader": ".hooks.core.wiring",
        "Recorder": ".hooks.recording.recorder",
        "Retrofit": ".retrofitting.handle",
        "Source": ".hooks.core.wiring",
        "TrainerCallback": ".hooks.recording.trainer_callback",
        "Wiring": ".hooks.core.wiring",
        "ablate": ".hooks.ablation.ablating",
        "analysis": ".analysis",
        "audit": ".hooks.audit.checks",
        "capture": ".hooks.capture",
        "capture_checkpoints": ".series",
        "find_wiring": ".hooks.capture",
        "load_model": ".loading",
        "models": ".models",
        "open_run": ".store",
        "open_runs": ".store",
        "plot": ".plot",
        "reporting": ".reporting",
        "retrofit": ".retrofitting.handle",
        "save_ablation": ".store",
        "save_run": ".store",
        "studies": ".studies",
    },
)

jupyter.register()


def __dir__() -> list[str]:
    return __all__
