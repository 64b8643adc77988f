"""The training loop, in one process or under `torchrun`."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from tqdm.auto import tqdm

from attnres_lens.errors import InputError
from attnres_lens.hooks.recording.recorder import Recorder
from attnres_lens.models import Transformer
from attnres_lens.training.architecture import Architecture
from attnres_lens.training.job import TrainingJob
from attnres_lens.training.norm_damping import warn_of_damping
from attnres_lens.training.objective import Objective
from attnres_lens.training.state import restore_state, save_state
from attnres_lens.training.tokens import TokenSequence

PROBE_SEQUENCES = 8
SOLVED_TOKENS = 256
WARM_UP_SHARE = 0.05


def train(
    job: TrainingJob, device: torch.device, resume: bool = False, position: int = 0
) -> Generator[float | None, None, None]:
    """Train and record a job, yielding after each step so that several jobs can take turns.

    Rank 0 yields its latest held-out loss, and the other ranks yield None.

    Args:
        job: What to train.
        device: This process's device.
        resume: Go on from the run's latest checkpoint, if there is one.
        position: The line of the terminal for this job's progress bar.
    """
    config = job.train
    rank, n_ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if config.batch_size % n_ranks:
        raise InputError(f"A batch of {config.batch_size} cannot be split evenly over {n_ranks} processes.")
    job.check(resume)
    if n_ranks > 1:
        dist.barrier()  # rank 0 must not create the run while another is still looking for it

    window = config.seq_len + 1
    tokens, held_out_tokens = job.corpus.split(config.seq_len)
    held_out = torch.from_numpy(held_out_tokens.spread_windows(config.held_out_sequences, window)).to(device)
    model = job.make_model(device)
    optimizer = job.make_optimizer(model)
    first_step = restore_state(job.out, model, optimizer) if resume else 0
    if rank == 0 and first_step == 0 and isinstance(model, Transformer):
        warn_of_damping(model, held_out[: min(PROBE_SEQUENCES, config.batch_size), :-1])
    objective = Objective(job, model, device)
    parallel_model = model
    if n_ranks > 1:
        may_skip_weights = isinstance(job.model, Architecture)
        parallel_model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=may_skip_weights)

    held_out_loss = None
    with (
        _make_recorder(job, model, held_out_tokens, resume) as recorder,
        tqdm(
            desc=job.out.stem,
            total=config.steps,
            initial=first_step,
            position=position,
            unit="step",
            disable=True if rank > 0 else None,  # None hides it only outside a terminal
        ) as progress,
    ):
        # The last round updates nothing: it is there to record the final weights.
        for step in range(first_step, config.steps + 1):
            is_last = step == config.steps
            if rank == 0 and step > first_step and (is_last or step % config.checkpoint_every == 0):
                recorder.flush()
                save_state(job.out, step, partial(job.save_model, model), optimizer)
            if rank == 0 and (is_last or step % config.every == 0):
                held_out_loss = objective.mean_loss(model, held_out)
                recorder.log(step, held_out_loss=held_out_loss)
                progress.set_postfix_str(f"held-out loss {held_out_loss:.3f}")

            batch = torch.from_numpy(tokens.random_windows(config.batch_size, window, config.seed, step))
            own_share = batch.chunk(n_ranks)[rank].to(device)
            with recorder.step(step, tokens_seen=step * config.batch_size * config.seq_len, force=is_last):
                scalars = objective.backward(parallel_model, own_share)
                recorder.log(step, **scalars)  # inside the step, where all ranks can agree that the loss is a spike
            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip)
            recorder.log(step, lr=_learning_rate(config.lr, config.steps, step), grad_norm=grad_norm)
            if not is_last:
                for group in optimizer.param_groups:
                    group["lr"] = _learning_rate(group["peak_lr"], config.steps, step)
                optimizer.step()
                objective.balance()
                progress.update()
            optimizer.zero_grad()
            yield held_out_loss


def _make_recorder(job: TrainingJob, model: nn.Module, held_out_tokens: TokenSequence, resume: bool) -> Recorder:
    config = job.train
    probe = torch.from_numpy(held_out_tokens.spread_windows(PROBE_SEQUENCES, config.seq_len))
    if config.per_token:  # the probe is cut so that all its tokens are solved, and its text has no holes
        n_sequences = max(1, SOLVED_TOKENS // config.seq_len)
        probe = probe[:n_sequences, :SOLVED_TOKENS]
    return Recorder(
        model,
        job.out,
        config.every,
        resume=resume,
        config=job.settings() | dict(job.notes),
        probe=probe,
        per_token=config.per_token,
        spikes=config.spikes,
        tokenizer=job.corpus.tokenizer,
        tokens=SOLVED_TOKENS,
    )


def _learning_rate(peak: float, steps: int, step: int) -> float:
    warm_up = min(1.0, (step + 1) / max(1.0, WARM_UP_SHARE * steps))
    decay = 0.55 + 0.45 * math.cos(math.pi * step / steps)  # from 1 down to 0.1
    return peak * warm_up * decay


@contextmanager
def process_group(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, join the other processes until the block ends. Yield this process's own `device`."""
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
