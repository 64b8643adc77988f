"""Telling a sublayer that did not run, as under LayerDrop, from one whose output is not finite. Both leave NaN."""

import numpy as np

from attnres_lens.schema import Status


def skipped_sources(output_rms: np.ndarray, status: np.ndarray) -> np.ndarray:
    """Return which sources did not run, as `[..., source]`.

    Such a source has no value, and its reader's whole row is unknown. The reader of one that diverged was measured,
    or is marked as not finite.

    Args:
        output_rms: One summary over tokens, as `[..., source]`.
        status: The status of the mixing matrix, as `[..., reader, source]`.
    """
    reader_ran = ((status == Status.MEASURED) | (status == Status.NOT_FINITE)).any(axis=-1)
    source_ran = np.ones(output_rms.shape, bool)  # the embedding always runs
    source_ran[..., 1:] = reader_ran[..., :-1]  # reader i feeds source i + 1, and the final reader feeds none
    return np.isnan(output_rms) & ~source_ran
