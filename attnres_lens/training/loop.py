"""The training loop, in one process or under `torchrun`."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.hooks.recording.recorder import Recorder
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.store import is_run, open_run
from attnres_lens.training.config import TrainConfig
from attnres_lens.training.data import Corpus, random_windows, spread_windows
from attnres_lens.training.state import checkpoints_of, restore_state, save_state

HELD_OUT_SEQUENCES = 64
PROBE_SEQUENCES = 8
PACING = ("every", "checkpoint_every")  # settings that do not change the weights


@dataclass(frozen=True)
class Job:
    out: Path
    corpus: Corpus
    model: ModelConfig
    train: TrainConfig

    def settings(self) -> dict[str, Any]:
        return asdict(self.model) | asdict(self.train) | {"text": self.corpus.name, "text_digest": self.corpus.digest}

    def differences(self) -> list[str]:
        """The settings in which the run at `out` was trained otherwise."""
        stored = open_run(self.out).attrs.get("config", {})
        return [
            name
            for name, value in self.settings().items()
            if name not in (*PACING, "text") and stored.get(name) != value
        ]


def train(
    job: Job, device: torch.device, resume: bool = False, position: int = 0
) -> Generator[float | None, None, None]:
    """Train and record, yielding after each step so that jobs can take turns. Rank 0 yields its held-out loss."""
    config = job.train
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    _check(job, ranks, resume)
    tokens, held_tokens = job.corpus.split(config.seq_len)
    held_out = spread_windows(held_tokens, HELD_OUT_SEQUENCES, config.seq_len + 1).to(device)
    probe = spread_windows(held_tokens, PROBE_SEQUENCES, config.seq_len)

    torch.manual_seed(config.seed)
    model = Transformer(job.model).to(device)
    optimizer = _optimizer(model, config)
    start = restore_state(job.out, model, optimizer) if resume else 0
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    held_out_loss = None
    with (
        Recorder(model, job.out, config.every, probe=probe, resume=resume, config=job.settings()) as rec,
        tqdm(
            desc=job.out.stem, total=config.steps, initial=start, position=position, unit="step", disable=rank > 0
        ) as bar,
    ):
        # The last round takes no step: it is there to record the final weights.
        for step in range(start, config.steps + 1):
            is_last = step == config.steps
            if step > start and (is_last or step % config.checkpoint_every == 0) and rank == 0:
                rec.flush()
                save_state(job.out, step, model, optimizer)
            if (is_last or step % config.every == 0) and rank == 0:
                with torch.no_grad():
                    held_out_loss = float(
                        torch.cat([_losses(model, it) for it in held_out.split(config.batch_size)]).mean()
                    )
                rec.log(step, held_out_loss=held_out_loss)
                bar.set_postfix_str(f"held-out loss {held_out_loss:.3f}")

            batch = random_windows(tokens, config.batch_size, config.seq_len + 1, config.seed, step)
            with rec.step(step, tokens_seen=step * config.batch_size * config.seq_len, force=is_last):
                loss = _losses(parallel, batch.chunk(ranks)[rank].to(device)).mean()
                loss.backward()
            if ranks > 1:
                dist.all_reduce(loss := loss.detach() / ranks)
            lr = _learning_rate(config, step)
            rec.log(step, loss=loss, lr=lr, grad_norm=nn.utils.clip_grad_norm_(model.parameters(), config.clip))
            if not is_last:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
                bar.update()
            optimizer.zero_grad()
            yield held_out_loss


def _check(job: Job, ranks: int, resume: bool) -> None:
    if job.train.batch_size % ranks:
        raise InputError(f"A batch of {job.train.batch_size} cannot be split evenly over {ranks} processes.")
    if job.model.vocab_size < 256:
        raise InputError(f"Text is read as bytes, so vocab_size must be at least 256; got {job.model.vocab_size}.")
    if resume and is_run(job.out):
        if differing := job.differences():
            raise InputError(f"Cannot resume {job.out}: it was trained with another {', '.join(differing)}.")
    elif is_run(job.out):
        raise OccupiedError(
            f"{job.out} already holds a run; it is never overwritten. Choose another --out, or --resume."
        )
    elif checkpoints_of(job.out).exists():
        raise OccupiedError(f"{checkpoints_of(job.out)} exists, and is never overwritten. Choose another --out.")
    if ranks > 1:
        dist.barrier()  # rank 0 must not create the run while another is still looking for it


def _losses(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten(), reduction="none")


def _optimizer(model: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    groups = [
        {"params": [it for it in model.parameters() if it.ndim == 2], "weight_decay": config.weight_decay},
        {"params": [it for it in model.parameters() if it.ndim != 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=(0.9, 0.95), fused=True)


def _learning_rate(config: TrainConfig, step: int) -> float:
    warm_up = min(1.0, (step + 1) / max(1.0, 0.05 * config.steps))
    return config.lr * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / config.steps))


@contextmanager
def process_group(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, join the other processes. Gives this process's own device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield device
        return
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield device
    finally:
        dist.destroy_process_group()
