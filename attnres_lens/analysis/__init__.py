"""From records to numbers: xarray in, xarray out. Nothing here opens a file or draws."""

from attnres_lens.analysis.dilution import embedding_contribution, headline, newest_contribution
from attnres_lens.analysis.selection import by_name, record_at, records, steps

__all__ = [
    "by_name",
    "embedding_contribution",
    "headline",
    "newest_contribution",
    "record_at",
    "records",
    "steps",
]
