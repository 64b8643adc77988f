"""From records to numbers: xarray in, xarray out. Nothing here opens a file or draws."""

from attnres_lens.analysis.catalog import QUANTITIES
from attnres_lens.analysis.claims import scorecard
from attnres_lens.analysis.costs import cost_table
from attnres_lens.analysis.dilution import headline
from attnres_lens.analysis.effects import ablations
from attnres_lens.analysis.health import findings
from attnres_lens.analysis.joining import caveats
from attnres_lens.analysis.losses import with_loss_name
from attnres_lens.analysis.queries import align, difference, drift, history, measure
from attnres_lens.analysis.scaling import compute_multiplier, fit_scaling
from attnres_lens.analysis.scores import score_table
from attnres_lens.analysis.seeds import group_seeds, seed_band, settings
from attnres_lens.analysis.selection import by_name, record_at, records, steps
from attnres_lens.analysis.step_history import spike_records
from attnres_lens.analysis.tokenwise import tokens

__all__ = [
    "QUANTITIES",
    "ablations",
    "align",
    "by_name",
    "caveats",
    "compute_multiplier",
    "cost_table",
    "difference",
    "drift",
    "findings",
    "fit_scaling",
    "group_seeds",
    "headline",
    "history",
    "measure",
    "record_at",
    "records",
    "score_table",
    "scorecard",
    "seed_band",
    "settings",
    "spike_records",
    "steps",
    "tokens",
    "with_loss_name",
]
