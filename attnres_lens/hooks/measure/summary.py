"""From a reading's per-token numbers to a labelled record."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.core.wiring import Wiring
from attnres_lens.hooks.measure.meter import Options, Reading
from attnres_lens.hooks.measure.rows import Weights, block_weights, fits_softmax
from attnres_lens.hooks.measure.sampling import PADDING
from attnres_lens.schema import EMBED, FINAL, SIGNIFICANT, SPARE_CHANNELS, STATS, Status, listed, make_record

#: Up to this multiple of the rounding limit a row is kept and marked; beyond it, its coefficients are not M.
BLANK_FROM = 3


def summarise(reading: Reading, options: Options, attrs: Mapping[str, Any]) -> xr.Dataset:
    """`reading.arrays` are on the host. Each of `n_ranks` took its own mean loss, of which the step's is the mean."""
    arrays, wiring = reading.arrays, reading.wiring
    real, first, graded = arrays["all/real"], arrays["all/first"], arrays["all/graded"]
    if not real.any():
        raise InputError("The mask leaves no real token.")
    n_ranks = float(arrays.get("n_ranks", 1))
    sample = _sampled(arrays, options.tokens)
    with np.errstate(all="ignore"):
        values = {name: _stats(arrays[f"all/{name}"], real, first) for name in ("input_rms", "output_rms", "block_rms")}
        values["input_rms"][[row.normed for row in wiring.readers]] = np.nan
        values["output_grad_rms"] = _stats(arrays["all/output_grad_rms"], graded, first) * graded.sum() / n_ranks
        values |= _mixing(reading, sample, options.per_token)
    values["param_grad_norm"] = np.full(len(wiring.sources), np.nan)
    for name in ("param_grad_norm", "train_grad_norm", "query_grad_norm"):
        if name in arrays:
            values[name] = arrays[name].astype(float)
    if "query" in arrays:
        values["query"] = arrays["query"]
    if options.per_token:
        values |= {name: it for name, it in sample.items() if name.startswith("token_")}
        for name in [it for it in ("token", "token_predicted") if f"{it}_id" in sample]:
            values[f"{name}_text"] = np.array(
                [_text(options.tokenizer, int(it)) for it in sample[f"{name}_id"]], object
            )
    values |= {
        "loss": np.array(arrays.get("loss", np.nan), float),
        "tokens_seen": np.array(arrays.get("tokens_seen", np.nan), float),
        "overflow": np.array(arrays.get("overflow", False), bool),
        "n_tokens": real.sum(),
        "n_solved": np.array(len(sample["key"])),
    }
    if "fingerprint" in arrays:
        values["fingerprint"] = arrays["fingerprint"].astype(object)
    mask = "padding is left out" if reading.masked else "none, so all tokens count"
    attrs = {**attrs, "mask": mask, "wiring": wiring.to_dict()}
    record = make_record(values, _coordinates(wiring, reading.n_seen), attrs)
    for key, variable in record.items():
        if wiring.heads > 1 and str(key).removeprefix("token_").startswith(("alpha", "mixing")):
            variable.attrs |= {
                "long_name": f"{variable.long_name} (mean of {wiring.heads} heads)",
                "heads": wiring.heads,
            }
    return record


def complaints(record: xr.Dataset, width: int) -> dict[str, str]:
    """What a user must be told about a record, by topic."""
    found = {}
    if (over := record["unexplained"] > record["unexplained_limit"]).any():
        found["unexplained"] = (
            f"The sources do not explain readers {listed(record['reader'][over].values)}: up to "
            f"{float(record['unexplained'].max()):.2g} is left over, where rounding allows "
            f"{float(record['unexplained_limit'].max()):.2g}. Likely causes: a source is missing from the wiring, the "
            "stream itself is normalised (PostNorm), or a function applies dropout after a sublayer (record with "
            "probe=). Their mixing is NaN or not to be trusted; magnitudes and gradients still hold."
        )
    unsolved = record["unexplained"].isnull() & (record["status"] != Status.NOT_FINITE).all("source")
    if unsolved.any():
        found["width"] = (
            f"Readers {listed(record['reader'][unsolved].values)} see too many sources for a width of {width}: "
            f"solving needs {SPARE_CHANNELS} more dimensions than sources. "
            "Their mixing is NaN; magnitudes and gradients still hold."
        )
    return found


def warn_of(record: xr.Dataset, width: int) -> None:
    for complaint in complaints(record, width).values():
        warnings.warn(complaint, LensWarning, stacklevel=3)


def _sampled(arrays: Mapping[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
    """The real tokens with the smallest keys, in reading order."""
    key = arrays["sample/key"]
    chosen = np.argsort(key, kind="stable")[: min(count, int((key < PADDING).sum()))]
    chosen = chosen[np.lexsort((arrays["sample/token_position"][chosen], arrays["sample/token_sequence"][chosen]))]
    names = [name for name in arrays if name.startswith("sample/")]
    # The two large arrays are indexed reader by reader, so that they are never copied whole.
    return {"chosen": chosen} | {
        name[7:]: arrays[name] if arrays[name].ndim == 3 else arrays[name][chosen] for name in names
    }


def _stats(per_token: np.ndarray, real: np.ndarray, first: np.ndarray) -> np.ndarray:
    if not real.any():
        return np.full((per_token.shape[1], len(STATS)), np.nan)
    values = per_token[real].astype(float)
    stats = {
        "mean": values.mean(0),
        "median": np.median(values, 0),
        "max": values.max(0),
        "first": values[first[real]].mean(0),
    }
    return np.stack([stats[name] for name in STATS], axis=1)


def _mixing(reading: Reading, sample: Mapping[str, np.ndarray], per_token: bool) -> dict[str, np.ndarray]:
    rows = defaultdict(list)
    for index in range(len(reading.n_seen)):
        for name, value in _row(reading, sample, index).items():
            if per_token or not name.startswith("token_"):
                rows[name].append(value)
    return {name: np.stack(values, axis=int(name.startswith("token_"))) for name, values in rows.items()}


def _row(reading: Reading, sample: Mapping[str, np.ndarray], index: int) -> dict[str, np.ndarray]:
    wiring, n_seen, limit = reading.wiring, reading.n_seen[index], reading.limits[index]
    reader, blocks = wiring.readers[index], wiring.blocks or []
    row = Weights.of(sample, index, n_seen)
    row = Weights(row.value[sample["chosen"]], row.error[sample["chosen"]])
    finite = sample["finite"][:, index].all()
    unexplained = np.median(sample["unexplained"][:, index])
    if not finite or (unexplained > BLANK_FROM * limit and reader.weights is None):
        row = row.blanked()
    parts = np.abs(row.value) * sample["source_norm"][:, :n_seen]
    if "part_norm" in sample:
        parts = np.where(np.isnan(parts), np.nan, sample["part_norm"][sample["chosen"], index, :n_seen])
    contribution = parts / sample["reader_norm"][:, index, None]

    reach, block_rms = wiring.reach(reader, n_seen), sample.get("block_rms", np.empty(0))
    alpha = block_weights(row[:reach], blocks, block_rms, wiring.value_eps) if wiring.softmax else None
    if reader.normed:
        scale = alpha.total() if alpha and reader.softmax else row[:1]
        row, alpha = row.over(scale), alpha and alpha.over(scale)
        contribution = np.where(np.isnan(row.value), np.nan, contribution)

    def across(values: np.ndarray, size: int = len(wiring.sources), blank: float = np.nan) -> np.ndarray:
        return np.concatenate([values, np.full((*values.shape[:-1], size - values.shape[-1]), blank, values.dtype)], -1)

    mean, spread = _moments(row)
    status = np.where(np.isnan(mean), Status.UNKNOWN if finite else Status.NOT_FINITE, Status.MEASURED)
    result = {
        "mixing": across(mean),
        "mixing_std": across(spread),
        "mixing_error": across(_over_known(row.error, median=True)),
        "status": across(status.astype(np.int8), blank=Status.NOT_VISIBLE),
        "contribution": across(_over_known(contribution)),
        "unexplained": unexplained,
        "unexplained_limit": np.array(limit),
        "token_mixing": across(row.value),
        "token_mixing_error": across(row.error),
        "token_contribution": across(contribution),
        "token_unexplained": sample["unexplained"][:, index],
    }
    if alpha:
        # A reader with one block has no choice, whatever its scale: a first reader may skip the values' norm.
        if alpha.value.shape[1] == 1:
            alpha = Weights(np.where(np.isnan(alpha.value), np.nan, 1.0), alpha.error)
        if not (reader.softmax and fits_softmax(row[:reach], alpha, blocks, 10 * limit if limit < 1e-3 else limit)):
            alpha = alpha.blanked()
        positive = np.maximum(alpha.value, 0)
        entropy = -(positive * np.log(np.where(positive == 0, 1, positive))).sum(axis=1, keepdims=True)
        n_blocks = len(set(blocks))
        mean, spread = _moments(alpha)
        result |= {
            "alpha": across(mean, n_blocks),
            "alpha_std": across(spread, n_blocks),
            "alpha_entropy": _over_known(entropy)[0] + 0.0,
            "token_alpha": across(alpha.value, n_blocks),
        }
    return result


def _over_known(values: np.ndarray, median: bool = False) -> np.ndarray:
    """The mean over the tokens that have a value; NaN where those are under half."""
    known = np.isfinite(values)
    if known.all():  # several times faster
        return np.median(values, axis=0) if median else values.mean(axis=0)
    enough = 2 * known.sum(axis=0) >= len(values)
    return np.where(enough, (np.nanmedian if median else np.nanmean)(np.where(enough, values, 0), axis=0), np.nan)


def _moments(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the spread less what the standard errors account for: 0 unless it stands out from them."""
    mean = _over_known(weights.value)
    variance = _over_known((weights.value - mean) ** 2 - weights.error**2)
    # Noise alone gives a mean squared z-score of 1, or up to 1.5 where the errors are a little too small.
    precision = np.where(np.isnan(weights.value), np.nan, np.maximum(weights.error, 1e-100) ** -2)
    constant = np.nansum(weights.value * precision, axis=0) / np.nansum(precision, axis=0)
    scores = _over_known((weights.value - constant) ** 2 * precision)
    is_noise = scores < 1.5 * (1 + SIGNIFICANT * np.sqrt(2 / len(weights.value)))
    return mean, np.sqrt(np.where(is_noise, 0, np.maximum(variance, 0)))


def _text(tokenizer: Any, token: int) -> str:
    return "" if tokenizer is None or token < 0 else str(tokenizer.decode([token]))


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
        "stat": list(STATS),
    }
    return coords | ({"block": list(dict.fromkeys(blocks))} if wiring.softmax and blocks else {})


def _layer(name: str) -> int:
    number = next((part for part in name.split(".") if part.isdigit()), None)
    return -1 if name == EMBED or number is None else int(number)
