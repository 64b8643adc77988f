"""Power laws of loss against compute, and how much compute one curve saves over another."""

import math
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from attnres_lens.errors import InputError

CONFIDENCE = 0.95


def fit_scaling(compute: ArrayLike, loss: ArrayLike) -> xr.Dataset:
    """Fit `loss = coefficient · compute^exponent` by least squares in log space.

    `coefficient_low`, `exponent_high` and their like bound 95% intervals, which take the points as independent and are
    NaN for two points. The fit keeps its `compute` and `loss`, along `point`.

    Args:
        compute: The compute of each trained model, in any unit.
        loss: The loss of each.
    """
    from scipy.stats import linregress  # takes a second to import, which reading a run should not wait for

    compute, loss = _positive("compute", compute), _positive("loss", loss)
    if compute.size != loss.size:
        raise InputError(f"compute and loss need one value per model; got {compute.size} and {loss.size}.")
    if np.unique(compute).size < 2:
        raise InputError("A scaling fit needs at least two different amounts of compute.")
    log_compute, log_loss = np.log(compute), np.log(loss)
    line = linregress(log_compute, log_loss)
    freedom = compute.size - 2
    residuals = log_loss - line.intercept - line.slope * log_compute
    scatter = math.sqrt(residuals @ residuals / freedom) if freedom else math.nan
    fit = xr.Dataset({"compute": ("point", compute), "loss": ("point", loss), "scatter": scatter})
    fit["scatter"].attrs["long_name"] = "standard deviation of ln(loss) about the line"
    reach = t_quantile(freedom)
    for suffix, errors in {"": 0, "_low": -reach, "_high": reach}.items():
        # scipy's errors are NaN for a flat line, which is known exactly.
        fit[f"coefficient{suffix}"] = np.exp(line.intercept + errors * np.nan_to_num(line.intercept_stderr))
        fit[f"exponent{suffix}"] = line.slope + errors * np.nan_to_num(line.stderr)
    return fit


def compute_multiplier(baseline: xr.Dataset, other: xr.Dataset, compute: float | None = None) -> xr.Dataset:
    """Return how many times as much compute the baseline needs to reach the other fit's loss.

    `multiplier_low` and `multiplier_high` are Fieller's 95% interval: 0 and infinity if the baseline's exponent cannot
    be told from 0. All are NaN if the baseline's loss does not fall with compute.

    Args:
        baseline: A result of `fit_scaling`.
        other: Another, in the same unit of compute.
        compute: Where the other fit's loss is taken. By default, at its largest compute.
    """
    require_fit(baseline)
    require_fit(other)
    at = float(other["compute"].max() if compute is None else _positive("compute", [compute])[0])
    slope, centre = float(baseline["exponent"]), float(np.log(baseline["compute"]).mean())
    gap = _line(other, math.log(at)) - _line(baseline, centre)
    shifts = [gap / slope if slope < 0 else math.nan, math.nan, math.nan]
    # The interval is every shift u from the centre at which (gap − slope·u)² is within t² variances of 0.
    t_squared = t_quantile(min(baseline.sizes["point"], other.sizes["point"]) - 2) ** 2
    a = slope**2 - t_squared * _slope_variance(baseline)
    c = gap**2 - t_squared * (_variance_at(baseline, centre) + _variance_at(other, math.log(at)))
    if slope < 0 and math.isfinite(c):
        half = math.sqrt(max(0.0, (slope * gap) ** 2 - a * c))
        shifts[1:] = [(slope * gap - half) / a, (slope * gap + half) / a] if a > 0 else [-math.inf, math.inf]
    with np.errstate(over="ignore"):
        ratios = np.exp(np.array(shifts) + centre - math.log(at))
    names = ("multiplier", "multiplier_low", "multiplier_high")
    return xr.Dataset(dict(zip(names, ratios, strict=True)), {"compute": at})


def fitted_band(fit: xr.Dataset, compute: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fitted loss at each amount of compute, and the ends of its 95% interval."""
    x = np.log(compute)
    margin = t_quantile(fit.sizes["point"] - 2) * np.sqrt(_variance_at(fit, x))
    return np.exp(_line(fit, x)), np.exp(_line(fit, x) - margin), np.exp(_line(fit, x) + margin)


def t_quantile(freedom: float) -> float:
    """Return how many standard errors a 95% interval reaches to each side. NaN without a degree of freedom."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) if freedom > 0 else math.nan


def require_fit(fit: object) -> None:
    """Refuse anything but a result of `fit_scaling`."""
    if not isinstance(fit, xr.Dataset) or not {"exponent", "compute", "scatter"} <= set(fit.variables):
        raise InputError(f"Expected the result of fit_scaling; got {fit!r:.60}.")


def _line(fit: xr.Dataset, x: Any) -> Any:
    """Return the fitted ln(loss) at x, which is ln(compute)."""
    return math.log(float(fit["coefficient"])) + float(fit["exponent"]) * x


def _slope_variance(fit: xr.Dataset) -> float:
    return float(fit["scatter"]) ** 2 / (fit.sizes["point"] * np.log(fit["compute"].values).var())


def _variance_at(fit: xr.Dataset, x: Any) -> Any:
    """Return the variance of the fitted ln(loss) at x, which is ln(compute)."""
    centre = np.log(fit["compute"].values).mean()
    return float(fit["scatter"]) ** 2 / fit.sizes["point"] + _slope_variance(fit) * (x - centre) ** 2


def _positive(name: str, given: ArrayLike) -> np.ndarray:
    try:
        values = np.asarray(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers; got {given!r:.60}.") from error
    if values.ndim != 1:
        raise InputError(f"{name} must be a flat list with one value per model; got the shape {values.shape}.")
    bad = np.flatnonzero(~(np.isfinite(values) & (values > 0)))
    if bad.size:
        raise InputError(f"{name} must be finite and above 0, but point {bad[0]} is {values[bad[0]]}. Leave it out.")
    return values
