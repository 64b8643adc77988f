"""Record with the light install alone: `light.py REPORT`, where REPORT is pip's report of installing it."""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import attnres_lens as al

MOST_MEGABYTES = 120


class Sublayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(32), nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, stream: Tensor) -> Tensor:
        return stream + self.mlp(self.norm(stream))


def check_size(report: Path) -> None:
    added = [package["metadata"]["name"] for package in json.loads(report.read_text(encoding="utf-8"))["install"]]
    megabytes = sum(file.locate().stat().st_size for name in added for file in files(name)) / 1e6
    print(f"The light install adds {len(added)} packages and {megabytes:.0f} MB to torch and numpy.")
    assert megabytes < MOST_MEGABYTES
    assert not any(map(find_spec, ("transformers", "transformer_lens", "streamlit", "plotly", "scipy")))


def check_recording(path: Path) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(64, 32), Sublayer(), Sublayer(), nn.LayerNorm(32), nn.Linear(32, 64))
    ids = torch.randint(64, (2, 16))
    for step in range(2):
        model.zero_grad()
        with al.Recorder(model, path, every=1, resume=True, on_record=lambda *_: None) as recorder:
            with recorder.step(step):
                loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
                loss.backward()
            recorder.log(step, loss=loss)
    depth = al.open_run(path)["depth"]
    assert depth["step"].values.tolist() == [0, 1]
    np.testing.assert_allclose(depth["mixing"].sel(reader="final"), 1, atol=1e-4)
    whole_gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    np.testing.assert_allclose(depth["model_grad_norm"], float(whole_gradient.norm()), rtol=1e-5)
    print("It records, resumes, and opens its run.")


def check_message() -> None:
    command = subprocess.run([Path(sys.executable).with_name("attnres-lens"), "dashboard"], capture_output=True)
    assert command.returncode == 2 and command.stderr.startswith(b"error: ") and b"pip install" in command.stderr
    print("A part that it lacks says what to install.")


check_size(Path(sys.argv[1]))
with tempfile.TemporaryDirectory() as folder:
    check_recording(Path(folder, "run.zarr"))
check_message()
