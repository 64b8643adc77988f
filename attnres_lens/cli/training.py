"""The commands that train: `train` and `sweep`."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import OmitArgPrefixes, Positional

from attnres_lens import launch
from attnres_lens.models.config import ModelConfig
from attnres_lens.training.config import TrainConfig


@dataclass(frozen=True, kw_only=True)
class Train:
    """Train one of our models on text, and record it. Also runs under torchrun."""

    text: Positional[Path]
    """A text file, or a folder of them."""
    out: Path | None = None
    """The run; by default named after the scheme, in the folder of runs. Checkpoints go beside it."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    resume: bool = False
    """Go on from the run's latest checkpoint."""
    model: OmitArgPrefixes[ModelConfig] = field(default_factory=ModelConfig)
    training: OmitArgPrefixes[TrainConfig] = field(default_factory=TrainConfig)

    def run(self) -> None:
        from attnres_lens.loading import choose_device
        from attnres_lens.training.data import Corpus
        from attnres_lens.training.loop import Job, process_group, train
        from attnres_lens.training.state import checkpoints_of

        out = self.out or launch.runs_folder() / f"{self.model.residual}.zarr"
        job = Job(out, Corpus.read(self.text), self.model, self.training)
        with process_group(choose_device(self.device)) as device:
            *_, loss = train(job, device, self.resume)
        if loss is not None:
            print(f"{out}: held-out loss {loss:.3f}. Checkpoints are in {checkpoints_of(out)}.")


COMMANDS = {"train": Train}
