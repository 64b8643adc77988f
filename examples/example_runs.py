"""Make the package's example runs anew: `make examples`. Training goes to `runs/example`, and is reused."""

import shutil
import tempfile
from pathlib import Path

import torch
import xarray as xr
from torch import nn

import attnres_lens as al
from attnres_lens.cli.launch import EXAMPLES
from attnres_lens.cli.measuring import DEFAULT_TEXT
from attnres_lens.store import RunWriter
from attnres_lens.training.job import TrainingJob
from attnres_lens.training.loop import PROBE_SEQUENCES
from attnres_lens.training.state import checkpoints_of
from attnres_lens.training.study import read_study
from attnres_lens.training.sweep import jobs_of, train_all

STUDY = Path(__file__).with_suffix(".toml")
ABLATED_SEQUENCES = 32
FAULTY_LAYER, FAULTY_STEP, FAULT_FACTOR = 3, 310, 200
SENTENCES = (
    "The committee met on Tuesday and agreed to postpone the vote until the new figures were in.",
    "Water expands when it freezes, which is why pipes burst in a hard winter.",
    "She opened the letter, read it twice, and put it back in the drawer without a word.",
    "To reset the device, hold the power button for ten seconds and then release it.",
    "The home side scored twice in the last five minutes to win the match.",
    "Prices rose more slowly in the spring than most economists had expected.",
    "Chop the onions finely and fry them in butter until they are soft and golden.",
    "The castle was built in the twelfth century and rebuilt after a fire in 1540.",
)


def add_ablations(model: nn.Module, inputs: object, run: Path, has_alpha: bool) -> None:
    """Ablate `model` on `inputs` in each way that suits it, and store the results in `run`."""
    kinds = [("source", "mean"), ("edge", "zero")]
    if has_alpha:
        kinds += [("block", "renormalise"), ("alpha", "zero")]
    for by, how in kinds:
        al.save_ablation(al.ablate(model, inputs, by, how=how, exact=24), run)


def add_tokens(model: nn.Module, sequence: torch.Tensor, run: Path) -> None:
    """Store each token's mixing for one `sequence`, at the run's last step only, which keeps the package small."""
    record = al.capture(model, sequence, per_token=True, grads=False)
    tokens = record[[name for name, variable in record.items() if "token" in variable.dims]]
    with RunWriter(run, resume=True) as writer:
        writer.extend("tokens", writer.last_step, tokens.map(in_float32, keep_attrs=True))


def in_float32(variable: xr.DataArray) -> xr.DataArray:
    """Return floating-point values in single precision, and any others as they are."""
    return variable.astype("float32") if variable.dtype.kind == "f" else variable


def add_trained(job: TrainingJob, folder: Path) -> None:
    """Copy a finished job's run into `folder`, and add what needs its model: tokens, and for one seed the rest."""
    run = shutil.copytree(job.out, folder / job.out.name)
    model = al.load_model(checkpoints_of(job.out) / f"checkpoint-{job.train.steps}")
    _, held_out = job.corpus.split(job.train.seq_len)
    probe = torch.from_numpy(held_out.spread_windows(PROBE_SEQUENCES, job.train.seq_len))
    add_tokens(model, probe[:1], run)
    if job.train.seed == 0:
        text = torch.from_numpy(held_out.spread_windows(ABLATED_SEQUENCES, job.train.seq_len))
        add_ablations(model, text, run, model.scheme.softmax)
        al.add_lens(model, text, run)
        al.add_audit(model, probe, run)


def record_planted_spike(job: TrainingJob, run: Path) -> None:
    """Train the job's model at a constant rate, except that one MLP's is far too high at one step."""
    model = job.make_model(torch.device("cpu"))
    faulty = list(model.get_submodule(f"layers.{FAULTY_LAYER}.mlp.fn").parameters())
    healthy = [weight for weight in model.parameters() if weight not in set(faulty)]
    optimizer = torch.optim.AdamW([{"params": faulty}, {"params": healthy}], lr=job.train.lr, betas=(0.9, 0.95))
    tokens, held_out = job.corpus.split(job.train.seq_len)
    probe = torch.from_numpy(held_out.spread_windows(PROBE_SEQUENCES, job.train.seq_len))
    fault = f"{FAULT_FACTOR}× learning rate in mlp.{FAULTY_LAYER} at step {FAULTY_STEP}"
    config = job.settings() | {"planted_fault": fault}
    with al.Recorder(model, run, job.train.every, probe=probe, config=config, spikes=True) as rec:
        for step in range(job.train.steps + 1):
            windows = tokens.random_windows(job.train.batch_size, job.train.seq_len + 1, job.train.seed, step)
            ids = torch.from_numpy(windows)
            with rec.step(step):
                loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
                loss.backward()
                rec.log(step, loss=loss)
            nn.utils.clip_grad_norm_(model.parameters(), job.train.clip)
            optimizer.param_groups[0]["lr"] = job.train.lr * (FAULT_FACTOR if step == FAULTY_STEP else 1)
            optimizer.step()
            optimizer.zero_grad()


def capture_gpt2(run: Path) -> None:
    """Measure GPT-2 on a few documents, which are short enough for every token to be kept."""
    model, documents = al.load_model("openai-community/gpt2"), [DEFAULT_TEXT, *SENTENCES]
    al.save_run({0: al.capture(model, documents, per_token=True)}, run)
    add_ablations(model, SENTENCES, run, has_alpha=False)
    al.add_lens(model, documents, run)
    al.add_audit(model, DEFAULT_TEXT, run)


def main() -> None:
    """Train the study, add a run with a spike and a look at GPT-2, and pack them all."""
    jobs = jobs_of(read_study(str(STUDY)), Path("runs/example"), slice(None))
    failed = train_all(jobs, torch.device("cpu"))
    if failed:
        raise SystemExit(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        record_planted_spike(jobs[0], folder / "planted-spike.zarr")
        for job in jobs:
            add_trained(job, folder)
        capture_gpt2(folder / "gpt2.zarr")
        for lock in folder.glob("*/.*"):
            lock.unlink()
        shutil.make_archive(str(EXAMPLES.with_suffix("")), "zip", folder)


if __name__ == "__main__":
    main()
