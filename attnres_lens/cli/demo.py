"""The demo: a standard, a Block and a Full model, trained side by side from one seed on the same batches."""

from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path

import torch

from attnres_lens.errors import OccupiedError
from attnres_lens.models import ModelConfig
from attnres_lens.models.config import Residual
from attnres_lens.store import is_run, open_run, require_free, set_aside
from attnres_lens.training.config import TrainConfig
from attnres_lens.training.data import Corpus
from attnres_lens.training.job import Job
from attnres_lens.training.loop import train
from attnres_lens.training.state import checkpoints_of

SCHEMES: tuple[Residual, ...] = ("standard", "block", "full")
MAX_THREADS = 4  # more do not help at this width


def train_demo(folder: Path, steps: int, device: torch.device, watched: bool) -> None:
    """Finished runs are reused, interrupted ones go on, and those of other settings are set aside."""
    if watched:  # threads that must share a core with the dashboard and the browser wait for each other
        torch.set_num_threads(max(1, min(MAX_THREADS, torch.get_num_threads() - 1)))
    corpus = Corpus.standard_library()
    config = TrainConfig(steps=steps, every=min(25, max(1, steps // 4)), checkpoint_every=100, per_token=True)
    jobs = [Job(folder / f"demo-{it}.zarr", corpus, ModelConfig(residual=it), config) for it in SCHEMES]
    waiting = [job for job in jobs if not _is_done(job)]
    with ExitStack() as stack:
        turns = [
            stack.enter_context(closing(train(job, device, resume=True, position=n))) for n, job in enumerate(waiting)
        ]
        for _ in zip_longest(*turns):
            pass
    print()
    for job in jobs:
        loss = float(open_run(job.out)["scalars"].to_dataset()["held_out_loss"][-1])
        print(f"{job.out}: held-out loss {loss:.3f}{'' if job in waiting else ' (reused)'}")


def _is_done(job: Job) -> bool:
    if not is_run(job.out):
        require_free(job.out)
        if checkpoints_of(job.out).exists():
            set_aside(checkpoints_of(job.out))
        return False
    attrs = open_run(job.out).attrs
    if attrs.get("config", {}).get("text") != job.corpus.name:
        raise OccupiedError(f"{job.out} holds a run that is not the demo's. Move it, or give the demo another folder.")
    if not job.differences():
        return attrs["state"] == "finished"
    shelved = set_aside(job.out)
    if checkpoints_of(job.out).exists():
        checkpoints_of(job.out).rename(checkpoints_of(shelved))
    print(f"{job.out} had other settings, and is now {shelved}.")
    return False
