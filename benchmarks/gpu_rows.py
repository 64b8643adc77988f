"""The rows of `gpu_check.py`. Each takes a device and an empty folder, and runs in a process of its own.

A row returns what it found, or raises. One that needs a GPU rehearses what it can without, and then raises `NotRun`.
"""

import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xarray as xr
from gpu_models import Attention, BlockAttnRes, batch, llama, next_token_loss
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import flex_attention as flex

import attnres_lens as al

ROOT = Path(__file__).resolve().parent.parent
COMPARED = ("mixing", "alpha", "contribution", "input_rms", "output_rms", "output_grad_rms", "param_grad_norm")
#: The most that a variable may differ from the CPU's, as a share of its largest value.
FLOAT32_LIMIT, TF32_LIMIT, BFLOAT16_LIMIT = 1e-3, 1e-2, 5e-2
EVERY, LEARNING_RATE = 2, 0.1
#: What `torch.cuda.set_sync_debug_mode` warns of.
SYNC_WARNING = "called a synchronizing CUDA operation"
#: A step on 2,048 tokens needs about this many bytes: weights, gradients, activations and logits.
BYTES_NEEDED = {"1B": 15e9, "8B": 56e9}


class NotRun(Exception):
    """The row cannot be run on this machine."""


class Failed(Exception):
    """The row ran, and what it found is wrong."""


def cuda_tests(device: torch.device, folder: Path) -> str:
    if device.type != "cuda":
        raise NotRun("needs a GPU")
    missing = [name for name in ("pytest", "hypothesis", "transformer_lens") if find_spec(name) is None]
    if missing:
        raise NotRun(f"needs {', '.join(missing)}")
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.cuda" in path.read_text(encoding="utf-8")]
    options = ["-q", "-m", "cuda", "-o", "addopts=--import-mode=importlib", f"--basetemp={folder / 'tests'}"]
    tests = subprocess.run([sys.executable, "-m", "pytest", *options, *files], cwd=ROOT, capture_output=True, text=True)
    summary = tests.stdout.strip().rpartition("\n")[2]
    if tests.returncode != 0 or "skipped" in summary:
        print(tests.stdout, tests.stderr, file=sys.stderr)
        raise Failed(summary)
    return summary


def float32(device: torch.device, folder: Path) -> str:
    return _in_a_precision(device, folder, FLOAT32_LIMIT)


def tf32(device: torch.device, folder: Path) -> str:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise NotRun("needs a GPU with TF32")
    torch.backends.cuda.matmul.allow_tf32 = True  # the CPU's products stay exact
    return _on_a_gpu(device, _in_a_precision(device, folder, TF32_LIMIT), "the flag set")


def bfloat16_autocast(device: torch.device, folder: Path) -> str:
    return _in_a_precision(device, folder, BFLOAT16_LIMIT, autocast=True)


def bfloat16_weights(device: torch.device, folder: Path) -> str:
    return _in_a_precision(device, folder, BFLOAT16_LIMIT, dtype=torch.bfloat16)


def no_host_sync(device: torch.device, folder: Path) -> str:
    if device.type != "cuda":
        raise NotRun("needs a GPU")
    model, ids = BlockAttnRes().to(device), batch(0).to(device)
    if not _syncs_in(lambda: ids.sum().item()):
        raise Failed("torch did not report a deliberate sync, so it cannot vouch for none")
    next_token_loss(model, ids).backward()  # loads the kernels
    of_a_plain_step = _syncs_in(lambda: next_token_loss(model, ids).backward())
    with al.Recorder(model, folder / "run.zarr", every=1) as recorder:

        def record(step: int) -> None:
            model.zero_grad()
            with recorder.step(step):
                loss = next_token_loss(model, ids)
                loss.backward()
            recorder.log(step, loss=loss)
            recorder.flush()

        record(0)  # finds the wiring, which does wait for the device
        of_a_recorded_step = _syncs_in(partial(record, 1))
    _records(folder / "run.zarr", [0, 1])
    if len(of_a_recorded_step) > len(of_a_plain_step):
        places = ", ".join(sorted(set(of_a_recorded_step)))
        raise Failed(f"{len(of_a_recorded_step)} syncs, and {len(of_a_plain_step)} in a plain step: {places}")
    return f"{len(of_a_recorded_step)} syncs, and {len(of_a_plain_step)} in a plain step"


def inductor(device: torch.device, folder: Path) -> str:
    model = BlockAttnRes().to(device)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "eager")
    found = _trains_like_the_cpu(compiled, folder, n_steps=4)
    if counters["stats"]["unique_graphs"] != 1:
        raise Failed(f"{counters['stats']['unique_graphs']} graphs were compiled, and a plain training needs 1")
    return _on_a_gpu(device, f"{found}; one graph", "the eager backend")


def cuda_graphs(device: torch.device, folder: Path) -> str:
    model = BlockAttnRes().to(device)
    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "cudagraphs"}
    # Its first steps warm up and capture the graph. The last record is of a step that replays it.
    found = _trains_like_the_cpu(torch.compile(model, fullgraph=True, **options), folder, n_steps=5)
    _require_replay(folder, "CUDA graphs")
    if device.type == "cuda" and counters["inductor"]["cudagraph_skips"]:
        raise Failed("torch skipped CUDA graphs, so this row proves nothing")
    return _on_a_gpu(device, f"{found}; by replay", "a backend that captures nothing")


def flex_attention(device: torch.device, folder: Path) -> str:
    if device.type != "cuda":
        flex._validate_device = lambda *_: None  # torch refuses a backward pass on the CPU, but its eager one works
    attend = torch.compile(flex.flex_attention, backend="inductor" if device.type == "cuda" else "eager")

    @cache
    def causal(length: int) -> dict[str, Any]:
        mask = flex.create_block_mask(lambda row, head, query, key: query >= key, None, None, length, length, device)
        return {"block_mask": mask}

    causal(batch(0).shape[1])  # made before the training, as a trainer's is
    model = BlockAttnRes().to(device)
    for module in model.modules():
        if isinstance(module, Attention):
            module.attend, module.attend_options = attend, causal
    found = _trains_like_the_cpu(model, folder, n_steps=3)
    _require_replay(folder, "FlexAttention")
    return _on_a_gpu(device, f"{found}; by replay", "the eager backend")


def one_rank_job(device: torch.device, folder: Path) -> str:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # there is nobody else to reach
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(folder / "rendezvous"), 1), rank=0, world_size=1)
    try:
        replicated = nn.parallel.DistributedDataParallel(BlockAttnRes().to(device))
        with_ddp = _trains_like_the_cpu(replicated, folder / "ddp", n_steps=3)
        sharded, mesh = BlockAttnRes().to(device), init_device_mesh(device.type, (1,))
        for module in [*sharded.layers, sharded]:
            fully_shard(module, mesh=mesh)
        with_fsdp = _trains_like_the_cpu(sharded, folder / "fsdp", n_steps=3)
    finally:
        dist.destroy_process_group()
    return _on_a_gpu(device, f"DDP {with_ddp}; FSDP2 {with_fsdp}", "gloo")


def cost(size: str, device: torch.device, folder: Path) -> str:
    """Measure discovery and a recorded step. There is no optimizer, so a step is a forward and a backward pass."""
    is_cuda = device.type == "cuda"
    if is_cuda and torch.cuda.mem_get_info(device)[0] < BYTES_NEEDED[size]:
        raise NotRun(f"needs {BYTES_NEEDED[size] / 1e9:.0f} GB of free GPU memory")
    with device:
        model = llama(size if is_cuda else "tiny", torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (1, 2048 if is_cuda else 64), device=device)
    steps = count()

    def step(recorder: al.Recorder | None = None) -> None:
        with nullcontext() if recorder is None else recorder.step(next(steps)):
            next_token_loss(model, ids).backward()
        model.zero_grad()

    step()  # loads the kernels
    _, plain = _time_and_memory(step, device, rounds=3)
    wirings, discovery = _time_and_memory(lambda: al.find_wiring(model, ids), device, rounds=1)
    with al.Recorder(model, folder / "run.zarr", every=1, wiring=wirings[0]) as recorder:
        step(recorder)
        _, recorded = _time_and_memory(partial(step, recorder), device, rounds=3)
    records = _records(folder / "run.zarr", [0, 1, 2, 3])
    found = f"discovery {discovery}; plain step {plain}; recorded step {recorded}"
    has_every_source = records.sizes["source"] == 2 * model.config.num_hidden_layers + 1
    if not has_every_source or not (records["unexplained"] <= records["unexplained_limit"]).all():
        raise Failed(f"the record does not explain the model; {found}")
    return _on_a_gpu(device, found, "a tiny model")


def _on_a_gpu(device: torch.device, found: str, stand_in: str) -> str:
    """Return what was found, unless it was only a rehearsal."""
    if device.type != "cuda":
        raise NotRun(f"rehearsed with {stand_in}: {found}")
    return found


def _in_a_precision(
    device: torch.device, folder: Path, limit: float, dtype: torch.dtype = torch.float32, autocast: bool = False
) -> str:
    found = []
    for name, make in {"AttnRes": BlockAttnRes, "Llama": llama}.items():
        model, path = make().to(device, dtype), folder / f"{name}.zarr"
        with al.Recorder(model, path) as recorder, recorder.step(0):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = next_token_loss(model, batch(0).to(device))
            loss.backward()
        found.append(f"{name} {_compare(path, {0: al.capture(make(), batch(0))}, limit)}")
    return "; ".join(found)


def _trains_like_the_cpu(model: nn.Module, folder: Path, n_steps: int) -> str:
    """Train a `BlockAttnRes` with a recorder, and compare its records with captures of a plain twin on the CPU."""
    twin, expected = BlockAttnRes(), {}
    twin_optimizer = torch.optim.SGD(twin.parameters(), LEARNING_RATE)
    optimizer, device = torch.optim.SGD(model.parameters(), LEARNING_RATE), next(model.parameters()).device
    with al.Recorder(model, folder / "run.zarr", every=EVERY) as recorder:
        for step in range(n_steps):
            torch.compiler.cudagraph_mark_step_begin()
            with recorder.step(step):
                next_token_loss(model, batch(step).to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    for step in range(n_steps):
        if step % EVERY == 0:
            expected[step] = al.capture(twin, batch(step))
        next_token_loss(twin, batch(step)).backward()
        twin_optimizer.step()
        twin_optimizer.zero_grad()
    return _compare(folder / "run.zarr", expected, FLOAT32_LIMIT)


def _compare(path: Path, expected: dict[int, xr.Dataset], limit: float) -> str:
    """Return the largest difference between a run and the records expected at its steps, or fail past the limit."""
    records = _records(path, list(expected))
    errors = []
    for step, record in expected.items():
        for name in COMPARED:
            if (name in record) != (name in records):
                raise Failed(f"only one of the two records has {name}")
            if name in record:
                errors.append((_relative_error(records[name].sel(step=step), record[name]), name))
    error, name = max(errors)
    if error > limit:
        raise Failed(f"{name} is off by {error:.1e}, and the limit is {limit:.0e}")
    return f"within {error:.0e}"


def _relative_error(actual: xr.DataArray, expected: xr.DataArray) -> float:
    known = np.isfinite(expected.values)
    if not known.any() or not np.array_equal(np.isfinite(actual.values), known):
        raise Failed(f"{expected.name} is NaN everywhere, or in other places than on the CPU")
    return float(abs(actual.values - expected.values)[known].max() / abs(expected.values[known]).max())


def _records(path: Path, steps: list[int]) -> xr.Dataset:
    """Return a run's records, which must be of these steps. The recorder only warns of a step that it lost."""
    depth = al.open_run(path).children.get("depth")
    recorded = [] if depth is None else depth["step"].values.tolist()
    if depth is None or recorded != steps:
        raise Failed(f"steps {recorded} were recorded, of {steps}")
    return depth.to_dataset()


def _require_replay(folder: Path, reason: str) -> None:
    if al.open_run(folder / "run.zarr").attrs.get("replayed") != reason:
        raise Failed(f"the recorder did not notice {reason}, so the step did not stay compiled")


def _syncs_in(action: Callable[[], Any]) -> list[str]:
    """Return the file and line of each call in `action` that makes the host wait for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [warning for warning in caught if SYNC_WARNING in str(warning.message)]
    return [f"{Path(warning.filename).name}:{warning.lineno}" for warning in syncs]


def _time_and_memory(action: Callable[[], Any], device: torch.device, rounds: int) -> tuple[list[Any], str]:
    """Return the action's results, and its median time with the peak of the GPU's memory, the model's included."""
    is_cuda = device.type == "cuda"
    wait = torch.cuda.synchronize if is_cuda else lambda: None
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    results, seconds = [], []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        results.append(action())
        wait()
        seconds.append(time.perf_counter() - start)
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if is_cuda else ""
    return results, f"{statistics.median(seconds):.3f} s{memory}"
