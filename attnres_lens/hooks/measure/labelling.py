"""Labelling: from a solved measurement on the host to a record, with names for everything."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.token_text import token_text
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.gradients import GradientNorms
from attnres_lens.hooks.measure.measurement import Sample
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.outliers import outlier_variables
from attnres_lens.hooks.measure.patches import PatchGrid
from attnres_lens.hooks.measure.results import MeasuredModel
from attnres_lens.hooks.measure.sample_means import sample_variables
from attnres_lens.hooks.measure.sampling import PADDING
from attnres_lens.hooks.measure.token_statistics import statistic_variables_of
from attnres_lens.schema import COORDINATES, EMBED, FINAL, POSITION_STARTS, STATS, make_record, statistic_variables


def label(
    measured: MeasuredModel,
    options: MeasureOptions,
    further: Mapping[str, Any],
    attrs: Mapping[str, Any],
    patches: PatchGrid | None = None,
) -> xr.Dataset:
    """Make the record.

    Args:
        measured: All that was measured, on the host.
        options: How it was measured.
        further: Variables that the caller knows, such as `tokens_seen`.
        attrs: The record's attributes, to which the mask and the wiring are added.
        patches: How the input is cut up, if it is images.
    """
    measurement = measured.measurement
    wiring, n_tokens = measurement.wiring, int(measurement.totals.n_real)
    assert measurement.n_seen is not None
    if not n_tokens:
        raise InputError("The mask leaves no real token.")
    order = _reading_order(measurement.sample)
    with np.errstate(all="ignore"):
        values: dict[str, Any] = statistic_variables_of(measurement, options.statistics)
        values |= outlier_variables(values, measurement)
        values |= sample_variables(measurement, order, options, n_tokens)
    if options.by_document and measured.totals is not None:
        values |= measured.totals.variables(wiring)
    values |= norm_variables(measured.norms)
    if measured.queries is not None and measured.norms.of_queries is not None:
        values |= {"query": measured.queries.numpy(), "query_grad_norm": measured.norms.of_queries.double().numpy()}
    if options.per_token:
        values |= _token_variables(measurement.sample, order, options.tokenizer)
    values |= {
        "loss": np.nan if measured.loss is None else float(measured.loss),
        "n_tokens": n_tokens,
        "n_solved": len(order),
        "tokens_seen": np.nan,
        "overflow": False,
        **further,
    }
    mask = "padding is left out" if measurement.masked else "none, so all tokens count"
    attrs = {**attrs, "mask": mask, "wiring": wiring.to_dict()}
    if wiring.stack is not None:
        attrs["stack"] = wiring.stack
    length = int(measurement.totals.n_slots) // int(measurement.n_sequences)
    if patches is not None and patches.fits(length):
        attrs["patch_grid"] = [patches.rows, patches.columns]
        if options.per_token:
            values |= patches.token_variables(values["token_position"], length)
    coords = _coordinates(wiring, measurement.n_seen)
    if options.by_document:
        coords["position"] = list(POSITION_STARTS)
    record = make_record(values, coords, attrs, options.statistics.definitions)
    for name, statistic in options.statistics.rows.items():
        for variable in statistic_variables(name, statistic.label).keys() & record.keys():
            record[variable].attrs["statistic"] = name
    if wiring.heads > 1:
        _note_heads(record, wiring.heads)
    return record


def norm_variables(norms: GradientNorms) -> dict[str, np.ndarray]:
    """Return the norms under the names that they have in a record."""
    return {
        "param_grad_norm": norms.of_sources.double().numpy(),
        "head_grad_norm": norms.of_head.double().numpy(),
        "model_grad_norm": norms.of_model.double().numpy(),
    }


def _reading_order(sample: Sample) -> np.ndarray:
    """Return the places of the sample's real tokens, by sequence and then by position."""
    (real,) = np.nonzero(sample.key.numpy() < PADDING)
    return real[np.lexsort((sample.position.numpy()[real], sample.sequence.numpy()[real]))]


def _token_variables(sample: Sample, order: np.ndarray, tokenizer: Any) -> dict[str, np.ndarray]:
    assert sample.solution is not None
    tensors = {"token_id": sample.token_id, "token_position": sample.position, "token_sequence": sample.sequence}
    tensors |= {name: tensor for name, tensor in sample.solution.per_token.items() if name.startswith("token_")}
    values = {name: tensor.numpy()[order] for name, tensor in tensors.items()}
    for ids, text in (("token_id", "token_text"), ("token_predicted_id", "token_predicted_text")):
        if ids in values:
            values[text] = np.array([_text(tokenizer, int(token)) for token in values[ids]], object)
    return values


def _text(tokenizer: Any, token: int) -> str:
    return "" if tokenizer is None or token < 0 else token_text(tokenizer, token)


def _note_heads(record: xr.Dataset, heads: int) -> None:
    for name, variable in record.items():
        if str(name).removeprefix("token_").removeprefix("position_").startswith(("alpha", "mixing")):
            variable.attrs |= {"long_name": f"{variable.long_name} (mean of {heads} heads)", "heads": heads}


def coordinates_along(dim: str, wiring: Wiring, n_seen: Sequence[int]) -> dict[str, xr.Variable]:
    """Return a record's coordinates of the readers or of the sources, for another result along them."""
    return {
        name: xr.Variable(dim, np.asarray(labels), COORDINATES[name].attrs)
        for name, labels in _coordinates(wiring, n_seen).items()
        if COORDINATES[name].dims == (dim,)
    }


def _coordinates(wiring: Wiring, n_seen: Sequence[int]) -> dict[str, Any]:
    sources, readers = [row.name for row in wiring.sources], [row.name for row in wiring.readers]
    blocks = wiring.blocks
    reach = [wiring.reach(row, count) for row, count in zip(wiring.readers, n_seen, strict=True)]
    n_layers = max(map(_layer, sources)) + 1
    coords = {
        "source": sources,
        "source_kind": [name.split(".")[0] for name in sources],
        "source_layer": [_layer(name) for name in sources],
        "source_block": blocks or [""] * len(sources),
        "source_tied": [row.tied for row in wiring.sources],
        "reader": readers,
        "reader_kind": [name.split(".")[0] for name in readers],
        "reader_layer": [n_layers if name.startswith(FINAL) else _layer(name) for name in readers],
        "reader_depth": [count - 1 for count in n_seen],
        "reader_newest": [sources[count - 1] for count in reach],
        "reader_normed": [row.normed for row in wiring.readers],
        "n_visible": [len(set(blocks[:count])) if blocks else count for count in reach],
        "other_source": sources,
        "other_reader": readers,
        "stat": list(STATS),
    }
    if wiring.softmax and blocks:
        coords["block"] = list(dict.fromkeys(blocks))
    return coords


def _layer(name: str) -> int:
    number = next((part for part in name.split(".") if part.isdigit()), None)
    return -1 if name == EMBED or number is None else int(number)
