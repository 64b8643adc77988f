"""The report: findings, the scorecard and the figures, on one page that needs no network."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
import xarray as xr

from attnres_lens import analysis, plot
from attnres_lens.analysis import effects
from attnres_lens.analysis.catalog import statistics_of
from attnres_lens.analysis.selection import Data, Run, by_name, oldest_first
from attnres_lens.errors import InputError, LensWarning
from attnres_lens.files import PathLike
from attnres_lens.reporting import files, overview, sections
from attnres_lens.reporting.scores import score_rows
from attnres_lens.reporting.sections import Section

#: Heatmaps show one seed of each model, and no more models than this.
MAX_HEATMAPS = 9
OF_WEIGHTS = ("locality", "embedding_weight", "far_skips", "look_back", "effective_blocks", "token_dependence")

CaptionedFigures = Iterator[tuple[Section, go.Figure]]


def report(data: Data, path: PathLike, step: int | None = None, *, loss_name: str | None = None) -> Path:
    """Write one HTML page that opens offline, and return its path.

    Args:
        data: A record, a run, or a dict of them by name.
        path: The page. An existing file is replaced only if it ends in `.html`.
        step: Each run shows its latest record up to this step, or its first if all come later.
        loss_name: The logged scalar that is the loss, where its name does not tell.
    """
    runs = by_name(data if loss_name is None else analysis.with_loss_name(data, loss_name))
    return files.write(path, ".html", _page(runs, step))


def _page(runs: Mapping[str, Run], step: int | None) -> Iterator[str]:
    import jinja2
    from plotly.offline import get_plotlyjs

    figures = ReportFigures(runs, step)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LensWarning)  # the page lists the caveats itself
        drawn = [(section, figure.to_json()) for section, figure in figures.in_order()]
    models = list(figures.groups)
    described = {name: overview.describe(run, step) for name, run in runs.items()}
    template = package_files("attnres_lens.reporting").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    yield from environment.from_string(template).generate(
        title=", ".join(models[:4]) + (f" and {len(models) - 4} more" if len(models) > 4 else ""),
        runs=list(overview.table(described, runs).values()),
        colors=figures.colors,
        caveats=analysis.caveats(runs),
        findings=figures.findings.to_dict("records"),
        card=None if figures.card is None else overview.claims(figures.card),
        scores=score_rows(runs, step),
        sections=sections,
        figures=drawn,
        plotly=get_plotlyjs(),
    )


class ReportFigures:
    """Chooses the figures that these runs have something to show in, and draws them."""

    def __init__(self, runs: Mapping[str, Run], step: int | None) -> None:
        self.runs, self.step = runs, step
        self.records = analysis.records(runs, step)
        if not self.records:
            raise InputError("There is no record to report yet.")
        self.groups = analysis.group_seeds(runs)
        self.colors = plot.seed_colors(analysis.group_seeds(oldest_first(runs)))
        self.with_alpha = {name: runs[name] for name, record in self.records.items() if "alpha" in record}
        self.card: xr.Dataset | None = analysis.scorecard(runs, step) if self.with_alpha else None
        self.findings = analysis.findings(runs, step).to_dataframe()
        self.bands = sections.BANDS if len(self.groups) < len(runs) else ""

    def in_order(self) -> CaptionedFigures:
        """Yield every figure of the page, from the top."""
        has_steps = _has_steps(self.runs)
        yield from self._spikes()
        if self.card is not None and self.card["value"].count():
            by_group = {label: self.colors[members[0]] for label, members in self.groups.items()}
            yield sections.CLAIMS_TO_SCALE, plot.scorecard(self.card, colors=by_group)
        if has_steps:
            yield sections.DYNAMICS.adding(self.bands), plot.dynamics(self.runs, self.step, **self._look(self.runs))
        if any("reader_cosine" in record for record in self.records.values()):
            yield sections.DEPTH_USE.adding(self.bands), plot.depth_use(self.runs, self.step, **self._look(self.runs))
        yield from self._heatmaps()
        yield from self._profiles()
        if has_steps:
            yield from self._over_training()
        yield from self._ablations()

    def _look(self, runs: Mapping[str, Run]) -> dict[str, Any]:
        """Return the seeds and the colours for a figure of these runs."""
        seeds = {label: [name for name in members if name in runs] for label, members in self.groups.items()}
        return {"seeds": seeds, "colors": self.colors}

    def _spikes(self) -> CaptionedFigures:
        spikes = self.findings[self.findings["kind"] == "loss_spike"].sort_values("value", ascending=False)
        for spike in spikes.drop_duplicates("run").head(MAX_HEATMAPS).itertuples():
            yield _of(sections.SPIKE, spike.run), plot.spike({spike.run: self.runs[spike.run]}, int(spike.step))

    def _heatmaps(self) -> CaptionedFigures:
        recorded = [[name for name in members if name in self.records] for members in self.groups.values()]
        first_seeds = [members[0] for members in recorded if members]
        shown = {name: self.runs[name] for name in first_seeds[:MAX_HEATMAPS]}
        yield sections.MATRICES["mixing"].adding(_how_many(shown, self.runs)), plot.mixing(shown, self.step)
        learning = {name: run for name, run in shown.items() if name in self.with_alpha}
        if learning:
            figure = plot.heatmap(learning, "ratio_to_uniform", self.step, by="block")
            yield sections.MATRICES["ratio_to_uniform"], figure
        yield sections.MATRICES["contribution"], plot.contribution(shown, self.step)

    def _profiles(self) -> CaptionedFigures:
        runs, step, look = self.runs, self.step, self._look(self.runs)
        if self.with_alpha:
            figure = plot.profile(self.with_alpha, OF_WEIGHTS, step, **self._look(self.with_alpha))
            yield sections.METRICS_BY_DEPTH.adding(self.bands), figure
        yield sections.DILUTION.adding(self.bands), plot.dilution(runs, step, **look)
        yield sections.GRADIENTS, plot.gradients(runs, step, **look)
        for statistic, variables in statistics_of(runs).items():
            yield _of(sections.STATISTIC, statistic), plot.profile(runs, list(variables), step, **look)

    def _over_training(self) -> CaptionedFigures:
        trained = {name: self.runs[name] for name, record in self.records.items() if "step" in record.coords}
        names = ["growth", "block_growth", "gradient_evenness"]
        if self.with_alpha.keys() & trained.keys():
            names += ["preference", "locality", "token_dependence"]
        yield sections.OVER_TRAINING, plot.history(trained, names, **self._look(trained))
        if _has_steps(self.with_alpha):
            yield sections.DRIFT, plot.drift(self.runs, **self._look(self.runs))

    def _ablations(self) -> CaptionedFigures:
        for kind in dict.fromkeys(kind for run in self.runs.values() for kind in effects.kinds(run)):
            having = {name: run for name, run in self.runs.items() if kind in effects.kinds(run)}
            shown = dict(list(having.items())[:MAX_HEATMAPS])
            section = _of(sections.ABLATION, kind).adding(_how_many(shown, having))
            yield section, plot.ablation(shown, kind, self.step, colors=self.colors)
            if kind != "alpha":
                figure = plot.weight_against_effect(shown, kind, self.step, colors=self.colors)
                yield _of(sections.WEIGHT_AGAINST_EFFECT, kind), figure
            if any("output_change" in result for result in effects.each_ablation(shown, kind, self.step).values()):
                yield _of(sections.LATER_EFFECTS, kind), plot.later_effects(shown, kind, self.step)


def _has_steps(runs: Mapping[str, Run]) -> bool:
    return any(len(analysis.steps(run)) > 1 for run in runs.values())


def _of(section: Section, subject: str) -> Section:
    """Return the section with its subject in the title, which the page escapes."""
    return replace(section, title=f"{section.title}: {subject}")


def _how_many(shown: Mapping[str, Run], runs: Mapping[str, Run]) -> str:
    return f"Shown: {len(shown)} of the {len(runs)} runs." if len(shown) < len(runs) else ""
