"""Telling a sublayer that did not run, as under LayerDrop, from one whose output is not finite. Both leave NaN."""

import numpy as np
import xarray as xr

from attnres_lens.schema import Status


def skipped_sources(output_rms: np.ndarray, status: np.ndarray, labels: xr.Dataset) -> np.ndarray:
    """Return which sources did not run, as `[..., source]`.

    Such a source has no value, and the whole row of each of its readers is unknown. The reader of one that diverged
    was measured, or is marked as not finite. A source without a reader, such as the embedding, always runs.

    Args:
        output_rms: One summary over tokens, as `[..., source]`.
        status: The status of the mixing matrix, as `[..., reader, source]`.
        labels: A record with the names of these readers and sources.
    """
    readers, sources = labels["reader"].values.tolist(), labels["source"].values.tolist()
    feeds = np.array([[f"{reader}.".startswith(f"{source}.") for source in sources] for reader in readers])
    reader_ran = ((status == Status.MEASURED) | (status == Status.NOT_FINITE)).any(axis=-1)
    source_ran = (reader_ran @ feeds) | ~feeds.any(axis=0)
    return np.isnan(output_rms) & ~source_ran
