"""The demo: a standard, a Block and a Full model, trained side by side from one seed on the same batches."""

from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path

import torch

from attnres_lens.errors import OccupiedError
from attnres_lens.models import ModelConfig
from attnres_lens.models.config import FAIR_NORM_EPS, Residual
from attnres_lens.store import is_run, open_run, require_free, set_aside
from attnres_lens.training.config import TrainConfig
from attnres_lens.training.data import Corpus
from attnres_lens.training.job import TrainingJob
from attnres_lens.training.loop import train
from attnres_lens.training.state import checkpoints_of

SCHEMES: tuple[Residual, ...] = ("standard", "block", "full")
MAX_THREADS = 4  # more do not help at this width


def train_demo(folder: Path, steps: int, device: torch.device, watched: bool) -> None:
    """Train the three models in turns, and print their losses.

    Finished runs are reused, interrupted ones go on, and those of other settings are set aside.

    Args:
        folder: Where the runs go.
        steps: Optimizer steps for each model.
        device: Where they train.
        watched: The dashboard is running, so leave it a core.
    """
    if watched:  # threads that must share a core with the dashboard and the browser wait for each other
        spare_threads = max(1, torch.get_num_threads() - 1)
        torch.set_num_threads(min(MAX_THREADS, spare_threads))
    corpus = Corpus.standard_library()
    config = TrainConfig(steps=steps, every=min(25, max(1, steps // 4)), checkpoint_every=100, per_token=True)
    models = [ModelConfig(residual=name, norm_eps=FAIR_NORM_EPS) for name in SCHEMES]
    jobs = [TrainingJob(folder / f"demo-{model.residual}.zarr", corpus, model, config) for model in models]
    for job in jobs:
        _make_room_for(job)
    waiting = [job for job in jobs if not job.is_finished()]
    with ExitStack() as stack:
        trainings = [train(job, device, resume=True, position=line) for line, job in enumerate(waiting)]
        for training in trainings:
            stack.enter_context(closing(training))
        for _ in zip_longest(*trainings):  # each round takes one step of each model
            pass
    print()
    for job in jobs:
        losses = open_run(job.out)["scalars"].to_dataset()["held_out_loss"]
        note = "" if job in waiting else " (reused)"
        print(f"{job.out}: held-out loss {float(losses[-1]):.3f}{note}")


def _make_room_for(job: TrainingJob) -> None:
    """Set aside what an earlier demo left at the job's path, unless the job can go on from it."""
    checkpoints = checkpoints_of(job.out)
    if not is_run(job.out):
        require_free(job.out)
        if checkpoints.exists():
            set_aside(checkpoints)
        return
    stored_config = open_run(job.out).attrs.get("config", {})
    if stored_config.get("text") != job.corpus.name:
        raise OccupiedError(f"{job.out} holds a run that is not the demo's. Move it, or give the demo another folder.")
    if job.differences():
        new_path = set_aside(job.out)
        if checkpoints.exists():
            checkpoints.rename(checkpoints_of(new_path))
        print(f"{job.out} had other settings, and is now {new_path}.")
