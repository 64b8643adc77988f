"""Single tokens: which were kept, their text, and a value for each."""

import numpy as np
import xarray as xr

from attnres_lens.analysis.evaluation import at_step, each_at
from attnres_lens.analysis.regrouping import Regrouping
from attnres_lens.analysis.selection import Data, Run, by_name, group, load, record_at
from attnres_lens.analysis.spelling import labels_of, spelled
from attnres_lens.analysis.weights import bare, mean
from attnres_lens.errors import InputError, require_count
from attnres_lens.schema import listed

ABOUT = ("token_sequence", "token_position", "token_id", "token_text")
ABOUT_PATCHES = ("token_kind", "token_row", "token_column")


def has_tokens(run: Run) -> bool:
    """Return whether the run keeps values for single tokens."""
    return any(holder is not None and "token_id" in holder for holder in (group(run, "tokens"), group(run, "depth")))


def one_run(data: Data) -> tuple[str, Run]:
    """Return the name and the run, and refuse several."""
    runs = by_name(data)
    if len(runs) != 1:
        raise InputError(f"Tokens are shown for one record or run at a time; got {listed(runs)}.")
    return runs.popitem()


def tokens(data: Data, step: int | None = None) -> xr.Dataset:
    """Return the kept tokens in reading order, each with a `label` that can be printed on one line.

    Args:
        data: One record or run, measured with `per_token=True`.
        step: Each run gives its latest record up to this step, or its first if all come later. By default, its last.
    """
    _, run = one_run(data)
    if not has_tokens(run):
        each_at(run, "token_id", step)  # says why
    holder = group(run, "tokens") or group(run, "depth")
    assert holder is not None
    record = record_at(holder[[name for name in (*ABOUT, *ABOUT_PATCHES) if name in holder]], step)
    assert record is not None
    found = load(record)
    found = found.isel(token=found["token_position"].values >= 0)
    return found.assign(label=("token", np.array(labels_of(found), str)))


def sampled_from(run: Run, kept: xr.Dataset) -> int | None:
    """Return how many tokens were measured, if the `kept` ones of `tokens` are only a sample of them."""
    record = record_at(run, int(kept["step"]) if "step" in kept.coords else None)
    if record is None or int(record["n_solved"]) != kept.sizes["token"]:
        return None
    n_measured = int(record["n_tokens"])
    return n_measured if n_measured > kept.sizes["token"] else None


def of_token(data: Data, name: str, token: int, step: int | None = None, by: Regrouping | None = None) -> xr.Dataset:
    """Return one token's part of a quantity. `token` counts the kept tokens from 0, or back from −1."""
    key, run = one_run(data)
    found = tokens(run, step)
    count = found.sizes["token"]
    require_count("token", token, least=-count)
    if token >= count:
        raise InputError(f"{key} keeps {count} tokens, counted from 0; got token {token}.")
    part = at_step(run, name, step, by, token=token % count) or each_at(run, name, step).popitem()[1]
    return part.assign_coords({column: found[column].values[token] for column in (*ABOUT, "label")})


def logit_terms(data: Data, token: int, step: int | None = None) -> xr.Dataset:
    """Return the terms that add up to one token's predicted logit: each source's share, and the bias if there is one.

    Beside them are the `token_logit` itself, and the token that is `predicted`.
    """
    names = ("token_logit_share", "token_logit_bias", "token_logit", "token_predicted_text", "token_predicted_id")
    part, *rest = (of_token(data, name, token, step) for name in names)
    bias, logit, text, token_id = (other[name].item() for other, name in zip(rest, names[1:], strict=True))
    shares, sources = part["token_logit_share"].values.astype(float), part["source"].values.tolist()
    if bias:
        shares, sources = np.r_[shares, bias], [*sources, "bias"]
    about = {name: coordinate for name, coordinate in part.coords.items() if not coordinate.dims}
    terms = {"token_logit_share": ("source", shares), "token_logit": logit, "predicted": spelled(text, token_id)}
    return xr.Dataset(terms, {"source": sources} | about)


def per_token(data: Data, name: str, step: int | None = None, **labels: str) -> xr.Dataset:
    """Return the kept tokens with a `value` each. Without a reader, it is the mean over those that have a choice."""
    found = tokens(data, step)
    by: Regrouping | None = "block" if "block" in labels else "source" if "source" in labels else None
    part = each_at(data, name, step, by).popitem()[1]
    if "token" not in part[name].dims or part[name].dtype.kind not in "fi":
        raise InputError(f"{name} is not a number for each token.")
    for dim, label in labels.items():
        if dim not in part[name].dims or label not in part[dim].values:
            raise InputError(f"{name} has no {dim} {label!r}.")
    values = part[name].sel(labels).isel(token=slice(found.sizes["token"]))
    if "reader" in values.dims:
        seeing = part["n_visible"].values > 1
        if by is not None:
            names = part["source_block" if by == "block" else "source"].values.tolist()
            seeing &= part["reader_depth"].values >= names.index(labels[by])
        values = xr.DataArray(mean(values.variable, xr.Variable("reader", seeing), "reader"))
    left = [str(dim) for dim in values.dims if dim != "token"]
    if left:
        raise InputError(f"A value of {name} for each token needs a choice of {left[0]}, as in {left[0]}='embed'.")
    return found.assign(value=bare(values).assign_attrs(part[name].attrs))
