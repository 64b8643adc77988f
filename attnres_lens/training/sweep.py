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
from attnres_lens.training.data import Corpus
from attnres_lens.training.job import Job, with_vocabulary
from attnres_lens.training.loop import batch_loss, train
from attnres_lens.training.study import Study, Trial

TIMING_SECONDS = 15.0
CPU_TIMING_FLOP = 2e10  # a larger step is timed on a part of its batch


def jobs_of(study: Study, folder: Path, shard: slice) -> list[Job]:
    """A shard's runs, seed by seed, so that an unfinished sweep has every arm. All shards' runs are checked."""
    if study.data is None:
        raise InputError(f"The study {study.name} names no data. Pass --data, or set data at the top of its file.")
    if folder.exists() and not folder.is_dir():
        raise OccupiedError(f"{folder} is a file, and a study needs a folder. Choose another --out.")
    corpus = (
        Corpus.read(study.data, study.reading)
        if isinstance(study.data, Path)
        else Corpus.standard_library(study.reading)
    )
    jobs = [_job(study, it, corpus, folder) for it in study.trials]
    planned = {job.out for job in jobs}
    if others := sorted(it.name for it in folder.glob("*.zarr") if it not in planned and is_run(it)):
        raise OccupiedError(
            f"{folder} holds runs that are not in this study: {listed(others)}. Move them, or choose another --out."
        )
    for job in jobs:
        job.check(resume=True)
    return sorted(jobs[shard], key=lambda it: study.design.seeds.index(it.train.seed))


def _job(study: Study, trial: Trial, corpus: Corpus, folder: Path) -> Job:
    model = with_vocabulary(trial.model, corpus)
    parameters, tokens = count_parameters(model), trial.train.steps * trial.train.batch_size * trial.train.seq_len
    notes = {"study": study.name, "arm": trial.arm, "point": trial.point, "design": asdict(study.design)}
    cost = {"parameters": parameters, "tokens": tokens, "compute": 6.0 * parameters * tokens}
    return Job(folder / f"{trial.name}.zarr", corpus, model, trial.train, notes | cost)


@cache
def count_parameters(config: ModelConfig) -> int:
    """All but the input embedding, which is looked up and not multiplied. The output head counts."""
    with torch.device("meta"):
        model = Transformer(replace(config, tie_embeddings=False))
    return sum(it.numel() for it in model.parameters()) - model.embed.weight.numel()


def show_plan(study: Study, jobs: Sequence[Job], device: torch.device) -> None:
    waiting = [job for job in jobs if not job.is_finished()]
    print(f"{study.name}: {len(jobs)} runs, of which {len(jobs) - len(waiting)} are finished.")
    if not waiting:
        return
    columns = ("arm", "point", "parameters", "tokens", "compute")
    rows = pd.DataFrame([{name: job.notes[name] for name in columns} for job in waiting])
    plan = rows.groupby(list(columns), sort=False).size().rename("runs").reset_index()
    formats = {"parameters": "{:,}".format, "tokens": "{:,}".format, "compute": "{:.2e}".format}
    print(plan.loc[:, (plan != "").any()].to_string(index=False, formatters=formats))
    corpus = waiting[0].corpus
    passes = rows["tokens"].max() / len(corpus.split(waiting[0].train.seq_len)[0])
    print(f"Data: {corpus.name}, {len(corpus.tokens):,} tokens. The longest run makes {passes:.2g} passes over it.")
    print(f"Compute: {rows['compute'].sum():.2e} FLOP, as 6 × parameters × tokens.", flush=True)
    if math.isfinite(minutes := estimate_seconds(waiting, device) / 60):
        duration = f"{minutes / 60:,.0f} h" if minutes > 180 else f"{math.ceil(minutes)} min"
        print(
            f"Time: about {duration} on {device}, by a few trial steps; records and checkpoints add to it.", flush=True
        )


def estimate_seconds(jobs: Sequence[Job], device: torch.device) -> float:
    """Each shape is timed, until that has taken too long; the others are taken to run at the mean FLOP/s."""
    rates: dict[tuple, float] = {}
    deadline = time.perf_counter() + TIMING_SECONDS
    shapes = [(it.model, it.train.batch_size, it.train.seq_len, it.train.bfloat16) for it in jobs]
    for shape, job in dict(zip(shapes, jobs, strict=True)).items():
        if time.perf_counter() > deadline:
            break
        try:
            rates[shape] = _seconds_per_flop(job, device)
        except (RuntimeError, MemoryError):  # the run itself will report it
            continue
    usual = sum(rates.values()) / len(rates) if rates else math.nan
    return sum(job.notes["compute"] * rates.get(shape, usual) for shape, job in zip(shapes, jobs, strict=True))


def _seconds_per_flop(job: Job, device: torch.device) -> float:
    config = job.train
    per_sequence = 6 * job.notes["parameters"] * config.seq_len
    count = config.batch_size
    if device.type == "cpu":
        count = min(count, math.ceil(CPU_TIMING_FLOP / per_sequence))
    batch = torch.from_numpy(job.corpus.tokens.random_windows(count, config.seq_len + 1, 0, 0)).to(device)
    model = job.make_model(device)
    optimizer = job.make_optimizer(model)
    for _ in range(2):  # the first step warms up
        start = time.perf_counter()
        batch_loss(model, batch, config).backward()
        optimizer.step()
        optimizer.zero_grad()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / (count * per_sequence)


def train_all(jobs: Sequence[Job], device: torch.device) -> list[Job]:
    """Train what is not finished, each from its latest checkpoint. Returns the jobs that failed."""
    failed = []
    for number, job in enumerate(jobs, start=1):
        if job.is_finished():
            continue
        title, wall, cpu = f"[{number}/{len(jobs)}] {job.out.stem}", time.perf_counter(), time.process_time()
        try:
            *_, loss = train(job, device, resume=True)
        except Exception as error:
            print(
                f"{title} failed, and the sweep goes on. {type(error).__name__}: {error}", file=sys.stderr, flush=True
            )
            failed.append(job)
        else:
            times = f"{time.perf_counter() - wall:.0f} s ({time.process_time() - cpu:.0f} s of CPU time)"
            print(f"{title}: held-out loss {loss:.4f} in {times}", flush=True)
    return failed
