"""The training loop, in one process or under `torchrun`."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm.auto import tqdm

from attnres_lens.errors import InputError
from attnres_lens.hooks.recording.recorder import Recorder
from attnres_lens.training.config import TrainConfig
from attnres_lens.training.job import Job
from attnres_lens.training.state import restore_state, save_state

PROBE_SEQUENCES = 8
SOLVED_TOKENS = 256


def train(
    job: Job, device: torch.device, resume: bool = False, position: int = 0
) -> Generator[float | None, None, None]:
    """Train and record, yielding after each step so that jobs can take turns. Rank 0 yields its held-out loss."""
    config = job.train
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if config.batch_size % ranks:
        raise InputError(f"A batch of {config.batch_size} cannot be split evenly over {ranks} processes.")
    job.check(resume)
    if ranks > 1:
        dist.barrier()  # rank 0 must not create the run while another is still looking for it
    tokens, held_tokens = job.corpus.split(config.seq_len)
    held_out = torch.from_numpy(held_tokens.spread_windows(config.held_out_sequences, config.seq_len + 1)).to(device)
    probe = torch.from_numpy(held_tokens.spread_windows(PROBE_SEQUENCES, config.seq_len))
    if config.per_token:  # all of its tokens are then solved, so that the text has no holes
        probe = probe[: max(1, SOLVED_TOKENS // config.seq_len), :SOLVED_TOKENS]
    measuring: dict[str, Any] = {"probe": probe, "per_token": config.per_token, "tokens": SOLVED_TOKENS}

    model = job.make_model(device)
    optimizer = job.make_optimizer(model)
    start = restore_state(job.out, model, optimizer) if resume else 0
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    held_out_loss = None
    with (
        Recorder(
            model, job.out, config.every, resume=resume, config=job.settings() | dict(job.notes), **measuring
        ) as rec,
        tqdm(
            desc=job.out.stem,
            total=config.steps,
            initial=start,
            position=position,
            unit="step",
            disable=rank > 0 or None,
        ) as bar,
    ):
        # The last round takes no step: it is there to record the final weights.
        for step in range(start, config.steps + 1):
            is_last = step == config.steps
            if step > start and (is_last or step % config.checkpoint_every == 0) and rank == 0:
                rec.flush()
                save_state(job.out, step, partial(job.save_model, model), optimizer)
            if (is_last or step % config.every == 0) and rank == 0:
                with torch.no_grad():
                    held_out_loss = float(
                        torch.cat([_losses(model, it) for it in held_out.split(config.batch_size)]).mean()
                    )
                rec.log(step, held_out_loss=held_out_loss)
                bar.set_postfix_str(f"held-out loss {held_out_loss:.3f}")

            batch = torch.from_numpy(tokens.random_windows(config.batch_size, config.seq_len + 1, config.seed, step))
            with rec.step(step, tokens_seen=step * config.batch_size * config.seq_len, force=is_last):
                loss = batch_loss(parallel, batch.chunk(ranks)[rank].to(device), config)
                loss.backward()
            if ranks > 1:
                dist.all_reduce(loss := loss.detach() / ranks)
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip)
            rec.log(step, loss=loss, lr=_learning_rate(config.lr, config.steps, step), grad_norm=grad_norm)
            if not is_last:
                for group in optimizer.param_groups:
                    group["lr"] = _learning_rate(group["peak_lr"], config.steps, step)
                optimizer.step()
                bar.update()
            optimizer.zero_grad()
            yield held_out_loss


def batch_loss(model: nn.Module, windows: Tensor, config: TrainConfig) -> Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=config.bfloat16):
        return _losses(model, windows).mean()


def _losses(model: nn.Module, windows: Tensor) -> Tensor:
    output = model(windows[:, :-1])
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), windows[:, 1:].flatten(), reduction="none")


def _learning_rate(peak: float, steps: int, step: int) -> float:
    warm_up = min(1.0, (step + 1) / max(1.0, 0.05 * steps))
    return peak * warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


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
