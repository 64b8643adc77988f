"""From records to numbers: xarray in, xarray out. Nothing here opens a file or draws."""

from attnres_lens.analysis.costs import cost_table
from attnres_lens.analysis.dilution import embedding_contribution, headline, newest_contribution
from attnres_lens.analysis.scaling import compute_multiplier, fit_scaling
from attnres_lens.analysis.seeds import group_seeds, seed_band, settings
from attnres_lens.analysis.selection import by_name, record_at, records, steps

__all__ = [
    "by_name",
    "compute_multiplier",
    "cost_table",
    "embedding_contribution",
    "fit_scaling",
    "group_seeds",
    "headline",
    "newest_contribution",
    "record_at",
    "records",
    "seed_band",
    "settings",
    "steps",
]
