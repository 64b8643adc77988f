"""What a user must be told about a record: which of its numbers are missing or not to be trusted, and why."""

import xarray as xr

from attnres_lens.hooks.measure.measurement import Measurement
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.token_statistics import needs_rescaling
from attnres_lens.schema import SPARE_CHANNELS, Status, listed


def complaints(record: xr.Dataset, measurement: Measurement, options: MeasureOptions) -> dict[str, str]:
    """Return a message for each kind of trouble, by its topic."""
    found = {}
    over = record["unexplained"] > record["unexplained_limit"]
    if over.any():
        found["unexplained"] = (
            f"The sources do not explain readers {listed(record['reader'][over].values)}: up to "
            f"{float(record['unexplained'].max()):.2g} is left over, where rounding allows "
            f"{float(record['unexplained_limit'].max()):.2g}. Likely causes: the stream is no weighted sum of outputs, "
            "a source is missing from the wiring, or a function applies dropout after a sublayer (record with "
            "probe=). Their mixing is NaN or not to be trusted; magnitudes and gradients still hold."
        )
    is_finite = (record["status"] != Status.NOT_FINITE).all("source")
    unsolved = record["unexplained"].isnull() & is_finite & measurement.sample.reader_ran.any(dim=0).numpy()
    if unsolved.any():
        found["width"] = (
            f"Readers {listed(record['reader'][unsolved].values)} see too many sources for a width of "
            f"{measurement.width}: solving needs {SPARE_CHANNELS} more dimensions than sources. "
            "Their mixing is NaN; magnitudes and gradients still hold."
        )
    for name, failure in measurement.failed_statistics.items():
        found[f"statistic {name}"] = f"{failure} It is NaN where it failed."
    without_degree = [name for name, degree in options.statistics.degrees.items() if degree is None]
    if without_degree and needs_rescaling(measurement):
        found["gradient scale"] = (
            f"The statistics {listed(without_degree)} of the gradient are NaN. Over micro-batches or unequal ranks the "
            "gradient's scale is known only at the end, and these do not follow a power of that scale."
        )
    return found
