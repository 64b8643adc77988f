"""Training a study: its plan, its cost, and one run after another."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import pandas as pd
import torch

from attnres_lens.errors import InputError, OccupiedError
from attnres_lens.models import ModelConfig, Transformer
from attnres_lens.schema import listed
from attnres_lens.store import is_run
from attnres_lens.training.architecture import Architecture
from attnres_lens.training.data import Corpus
from attnres_lens.training.job import TrainingJob, with_vocabulary
from attnres_lens.training.loop import train
from attnres_lens.training.objective import Objective
from attnres_lens.training.study import Study, Trial

TIMING_SECONDS = 15.0
CPU_TIMING_FLOP = 2e10  # a larger step is timed on a part of its batch


def jobs_of(study: Study, folder: Path, shard: slice) -> list[TrainingJob]:
    """Return a shard's jobs seed by seed, so that an unfinished sweep has every arm.

    The jobs of all shards are checked, so that a mistake shows before any of them trains.

    Args:
        study: The study.
        folder: Where its runs go. It may hold no other runs.
        shard: The slice of the study's trials to return.
    """
    if study.data is None:
        raise InputError(f"The study {study.name} names no data. Pass --data, or set data at the top of its file.")
    if folder.exists() and not folder.is_dir():
        raise OccupiedError(f"{folder} is a file, and a study needs a folder. Choose another --out.")
    if isinstance(study.data, Path):
        corpus = Corpus.read(study.data, study.data_config)
    else:
        corpus = Corpus.standard_library(study.data_config)
    jobs = [_job(study, trial, corpus, folder) for trial in study.trials]
    planned = {job.out for job in jobs}
    others = sorted(path.name for path in folder.glob("*.zarr") if path not in planned and is_run(path))
    if others:
        raise OccupiedError(
            f"{folder} holds runs that are not in this study: {listed(others)}. Move them, or choose another --out."
        )
    for job in jobs:
        job.check(resume=True)
    return sorted(jobs[shard], key=lambda job: study.design.seeds.index(job.train.seed))


def _job(study: Study, trial: Trial, corpus: Corpus, folder: Path) -> TrainingJob:
    model: ModelConfig | Architecture = with_vocabulary(trial.model, corpus)
    if trial.architecture.architecture is not None:
        model = Architecture.read(trial.architecture, trial.model, corpus)
    parameters = count_parameters(model)
    tokens = trial.train.steps * trial.train.batch_size * trial.train.seq_len
    notes = {"study": study.name, "arm": trial.arm, "point": trial.point, "design": asdict(study.design)}
    cost = {"parameters": parameters, "tokens": tokens, "compute": 6.0 * parameters * tokens}
    return TrainingJob(folder / f"{trial.name}.zarr", corpus, model, trial.train, notes | cost)


@cache
def count_parameters(config: ModelConfig | Architecture) -> int:
    """Count a model's parameters without the input embedding, which is looked up and not multiplied.

    The output head counts, even if it is tied to the embedding. Of routed experts, only those that a token uses count.
    """
    if isinstance(config, Architecture):
        return config.count_parameters()
    with torch.device("meta"):
        model = Transformer(replace(config, tie_embeddings=False))
    return sum(parameter.numel() for parameter in model.parameters()) - model.embed.weight.numel()


def show_plan(study: Study, jobs: Sequence[TrainingJob], device: torch.device) -> None:
    """Print which of the study's `jobs` are still to train, and what they will cost on `device`."""
    waiting = [job for job in jobs if not job.is_finished()]
    print(f"{study.name}: {len(jobs)} runs, of which {len(jobs) - len(waiting)} are finished.")
    if not waiting:
        return
    columns = ["arm", "point", "parameters", "tokens", "compute"]
    rows = pd.DataFrame([{name: job.notes[name] for name in columns} for job in waiting])
    plan = rows.groupby(columns, sort=False).size().reset_index(name="runs")
    is_filled = (plan != "").any()  # a study without a grid has no points
    formats = {"parameters": "{:,}".format, "tokens": "{:,}".format, "compute": "{:.2e}".format}
    print(plan.loc[:, is_filled].to_string(index=False, formatters=formats))

    corpus = waiting[0].corpus
    training_tokens, _ = corpus.split(waiting[0].train.seq_len)
    passes = rows["tokens"].max() / len(training_tokens)
    print(f"Data: {corpus.name}, {len(corpus.tokens):,} tokens. The longest run makes {passes:.2g} passes over it.")
    print(f"Compute: {rows['compute'].sum():.2e} FLOP, as 6 × parameters × tokens.", flush=True)
    minutes = estimate_seconds(waiting, device) / 60
    if math.isfinite(minutes):
        duration = f"{minutes / 60:,.0f} h" if minutes > 180 else f"{math.ceil(minutes)} min"
        print(
            f"Time: about {duration} on {device}, by a few trial steps; records and checkpoints add to it.", flush=True
        )


def estimate_seconds(jobs: Sequence[TrainingJob], device: torch.device) -> float:
    """Estimate how long `jobs` will train on `device`. The result is NaN if no step could be timed.

    One step of each shape is timed, until that has taken too long. The other shapes are given the mean speed.
    """
    seconds_per_flop: dict[tuple, float] = {}
    deadline = time.perf_counter() + TIMING_SECONDS
    job_of_shape = {_shape_of(job): job for job in jobs}
    for shape, job in job_of_shape.items():
        if time.perf_counter() > deadline:
            break
        try:
            seconds_per_flop[shape] = _time_a_step(job, device)
        except (RuntimeError, MemoryError):  # the run itself will report it
            continue
    if not seconds_per_flop:
        return math.nan
    mean = sum(seconds_per_flop.values()) / len(seconds_per_flop)
    return sum(job.notes["compute"] * seconds_per_flop.get(_shape_of(job), mean) for job in jobs)


def _shape_of(job: TrainingJob) -> tuple:
    """Return all that decides how long one of the job's steps takes."""
    return job.model, job.train.batch_size, job.train.seq_len, job.train.bfloat16


def _time_a_step(job: TrainingJob, device: torch.device) -> float:
    """Return the seconds per FLOP of one training step."""
    config = job.train
    flop_per_sequence = 6 * job.notes["parameters"] * config.seq_len
    n_sequences = config.batch_size
    if device.type == "cpu":
        n_sequences = min(n_sequences, math.ceil(CPU_TIMING_FLOP / flop_per_sequence))
    windows = job.corpus.tokens.random_windows(n_sequences, config.seq_len + 1, seed=0, step=0)
    batch = torch.from_numpy(windows).to(device)
    model = job.make_model(device)
    optimizer = job.make_optimizer(model)
    objective = Objective(job, model, device)
    for _ in range(2):  # the first step warms up
        start = time.perf_counter()
        objective.backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / (n_sequences * flop_per_sequence)


def train_all(jobs: Sequence[TrainingJob], device: torch.device) -> list[TrainingJob]:
    """Train the unfinished `jobs` on `device`, each from its latest checkpoint. Return those that failed."""
    failed = []
    for number, job in enumerate(jobs, start=1):
        if job.is_finished():
            continue
        title = f"[{number}/{len(jobs)}] {job.out.stem}"
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        try:
            *_, loss = train(job, device, resume=True)
        except Exception as error:
            print(
                f"{title} failed, and the sweep goes on. {type(error).__name__}: {error}", file=sys.stderr, flush=True
            )
            failed.append(job)
        else:
            times = f"{time.perf_counter() - wall_start:.0f} s ({time.process_time() - cpu_start:.0f} s of CPU time)"
            print(f"{title}: held-out loss {loss:.4f} in {times}", flush=True)
    return failed
