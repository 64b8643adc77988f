# The package's public names. Type checkers read this file, and so does lazy_loader when the package is imported.

from . import analysis as analysis
from . import models as models
from . import plot as plot
from . import reporting as reporting
from . import studies as studies
from .errors import InputError as InputError
from .errors import LensError as LensError
from .errors import LensWarning as LensWarning
from .errors import NotFoundError as NotFoundError
from .errors import OccupiedError as OccupiedError
from .errors import StoreError as StoreError
from .errors import WiringError as WiringError
from .examining import add_audit as add_audit
from .examining import add_lens as add_lens
from .hooks.ablation.ablating import ablate as ablate
from .hooks.ablation.attribution import attribute as attribute
from .hooks.ablation.lens import logit_lens as logit_lens
from .hooks.audit.checks import audit as audit
from .hooks.audit.report import Audit as Audit
from .hooks.audit.report import Departure as Departure
from .hooks.capture import capture as capture
from .hooks.capture import find_wiring as find_wiring
from .hooks.core.wiring import Reader as Reader
from .hooks.core.wiring import Source as Source
from .hooks.core.wiring import Wiring as Wiring
from .hooks.recording.lightning_callback import LightningCallback as LightningCallback
from .hooks.recording.recorder import Recorder as Recorder
from .hooks.recording.trainer_callback import TrainerCallback as TrainerCallback
from .loading import load_model as load_model
from .loggers.to_tensorboard import TensorBoardLogger as TensorBoardLogger
from .loggers.to_wandb import WandbLogger as WandbLogger
from .retrofitting.handle import Retrofit as Retrofit
from .retrofitting.handle import retrofit as retrofit
from .scoring.evaluating import evaluate as evaluate
from .series import capture_checkpoints as capture_checkpoints
from .store import open_run as open_run
from .store import open_runs as open_runs
from .store import save_ablation as save_ablation
from .store import save_run as save_run
from .store import save_scores as save_scores

__version__: str
