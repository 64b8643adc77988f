"""Small records and ablations whose values tell which step, and which try at that step, they belong to."""

import numpy as np
import xarray as xr

MODEL = {"architecture": "planted", "config": {}}
LABELS = {"source": ["embed", "attn.0"], "source_block": ("source", ["a", "b"])}


def record(value, per_token=False, **more):
    variables = {"mixing": ("source", [value, value + 0.5]), "n_tokens": int(value), "note": f"note {value}", **more}
    if per_token:
        variables["token_mixing"] = (("token", "source"), np.full((3, 2), float(value)))
    return xr.Dataset(variables, LABELS, {"model": MODEL})


def ablation(value, **fingerprints):
    attrs = {"by": "source", "how": "zero", "model": MODEL, "blocks": ["a", "b"], "data": {"digest": "input"}}
    return xr.Dataset({"loss_change": ("source", [value, -value])}, LABELS, attrs | fingerprints)


def files_in(folder):
    """Return each file's content by its path in the folder, without the lock."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".writer.lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
