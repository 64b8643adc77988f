"""Solving: a measurement's sampled vectors are replaced by all that follows from them, still on the device."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from attnres_lens.hooks.core.blocks import running_sums
from attnres_lens.hooks.core.model_state import without_autocast
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.hooks.measure.fitting import fit_mixing
from attnres_lens.hooks.measure.geometry import token_geometry
from attnres_lens.hooks.measure.logit_shares import logit_shares
from attnres_lens.hooks.measure.measurement import Measurement, Solution
from attnres_lens.hooks.measure.solver import rounding_limit
from attnres_lens.statistics import rms


@torch.no_grad()
def solved(measurement: Measurement, parameters: Mapping[str, Tensor]) -> Measurement:
    """Return the measurement with a `Solution` in place of its vectors. `parameters` has the `needed_vectors`."""
    wiring, vectors, n_seen = measurement.wiring, measurement.sample.vectors, measurement.n_seen
    assert vectors is not None and n_seen is not None
    with without_autocast(vectors.sources[0].device):
        fit = fit_mixing(wiring, vectors, n_seen, parameters)
        block_rms = None
        if wiring.value_eps is not None and wiring.blocks:
            sums = running_sums([at_least_float32(source) for source in vectors.sources], wiring.blocks)
            block_rms = torch.stack([rms(block) for block in sums], dim=1)
        limit = max(1e-4, 3 * rounding_limit(set(measurement.dtypes), n_seen[-1]))
        per_token = token_geometry(wiring, vectors, measurement.sample.reader_ran, n_seen, fit, limit)
        if vectors.head is not None and wiring.heads == 1:
            per_token |= logit_shares(vectors.head, vectors.sources, fit.coefficient[:, -1], limit)
    sample = replace(measurement.sample, vectors=None, solution=Solution(fit, block_rms, per_token))
    return replace(measurement, sample=sample)
