"""Tokens: the measured text in colour, one token's own mixing, and the ablations that a run stores."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import address
import markup
import xarray as xr
from cards import attempt, card, chart
from controls import PageContext, Runs, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis import effects, tokenwise
from attnres_lens.analysis.claims import is_standard
from attnres_lens.analysis.evaluation import inputs
from attnres_lens.plot.patches import MAX_IMAGES
from attnres_lens.plot.tokens import columns_within
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section
from views import parts
from views.screen import card_width

ABLATED_AT_ONCE = 6
COLORS = {
    "token_entropy": Section(
        "Entropy", "Dark where a token spreads its weight over many blocks, pale where it picks few."
    ),
    "token_mixing": Section("Weight", "The weight that each token puts on the chosen source."),
    "token_contribution": Section("Contribution", "How much of the reader's input comes from the chosen source."),
    "token_logit_share": Section(
        "Logit share", "What the chosen source adds directly to the logit of each prediction."
    ),
}
MATRICES = {"token_mixing": "Weight", "token_contribution": "Contribution"}
OWN_MIXING = Section("This token's own mixing", "The other pages show means over tokens. This is a single one.")
USUAL_WIDTH = 940
PER_TOKEN = "attnres-lens capture MODEL --per-token"
NO_TOKENS = """with al.Recorder(model, "runs/mine.zarr", probe=batch, per_token=True) as rec: ...
al.save_run({0: al.capture(model, text, per_token=True)}, "runs/look.zarr")"""
NO_ABLATIONS = 'al.save_ablation(al.ablate(model, text, by="source"), "runs/mine.zarr")'


def show(view: PageContext) -> None:
    """Show the page."""
    step = choose_step(view.runs)
    having = {name: run for name, run in view.runs.items() if tokenwise.has_tokens(run)}
    if having:
        _tokens(having, step)
    else:
        caption = "None of the chosen runs keeps its tokens. Each of these lines does."
        parts.how_to("text", Section("Tokens", caption), PER_TOKEN, NO_TOKENS)
    _ablations(view, parts.open_ended(view.runs, step))


def _tokens(runs: Runs, step: int | None) -> None:
    with toolbar():
        learning = next((key for key in runs if inputs(runs[key], "token_alpha") is not None), None)
        key = parts.choose_run("Run", "of", runs, learning)
        run = {key: runs[key]}
        known = {name: section.title for name, section in COLORS.items() if inputs(runs[key], name) is not None}
        name = address.segments(
            "Colour by", "show", known, "token_entropy" if "token_entropy" in known else "token_contribution"
        )
        labels = _labels(runs[key], name)
    found, _ = attempt(partial(analysis.tokens, run, step))
    if found is None or not found.sizes["token"]:
        return
    token = address.number("token")
    token = token if token is not None and token < found.sizes["token"] else _word_near_middle(found)
    is_image = "token_row" in found
    title, unit = ("The measured images", "patch") if is_image else ("The measured text", "token")
    with card("text", Section(title, f"{COLORS[name].caption} Click a {unit}.")):
        columns = columns_within(card_width(USUAL_WIDTH))
        draw = partial(plot.text, run, name, step, token=token, columns=columns, **labels)
        chart("text", draw, partial(_text, run, name, step, labels), _choose_token)
        _note_what_is_missing(runs[key], found)
    with card("matrix", OWN_MIXING):
        # A standard residual's weights are all 1, so there the sizes say more.
        is_uniform, _ = attempt(partial(is_standard, runs[key]))
        default = "token_contribution" if is_uniform else "token_mixing"
        matrix = address.segments("Matrix", "matrix", MATRICES, default)
        draw = partial(plot.token_matrix, run, token, step, name=matrix)
        chart("token-matrix", draw, partial(tables.of_token, run, matrix, token, step))
    if "token_logit_share" in known:
        caption = (
            "What each source adds directly to the logit of the predicted next token. Indirect paths are not in it."
        )
        with card("logit", Section("This token's logit, by source", caption)):
            data = partial(tables.of_token, run, "token_logit_share", token, step)
            chart("logit-shares", partial(plot.logit_shares, run, token, step), data)


def _choose_token(point: Mapping[str, Any]) -> None:
    if point.get("first") is not None:
        address.write(token=int(point["first"]))


def _note_what_is_missing(run: xr.DataTree, tokens: xr.Dataset) -> None:
    n_measured = tokenwise.sampled_from(run, tokens)
    if n_measured:
        markup.note(
            f"They are a sample. To keep them all, pass --tokens {n_measured} to attnres-lens capture, or "
            f"tokens={n_measured} in Python.",
            lead=f"{tokens.sizes['token']:,} of {n_measured:,} tokens were kept.",
        )
    n_images = len(set(tokens["token_sequence"].values)) if "token_row" in tokens else 0
    if n_images > MAX_IMAGES:
        markup.note(f"These are the first {MAX_IMAGES} of {n_images} images. The CSV has them all.")
    if any("\ufffd" in label for label in tokens["label"].values):
        markup.note("Older runs store \ufffd for a token that is only a part of a character. A new capture shows it.")


def _word_near_middle(tokens: xr.Dataset) -> int:
    """Return the token to show until one is clicked: a word in the middle of the text, or an image's middle patch."""
    if "token_row" in tokens:
        rows, columns = tokens["token_row"].values, tokens["token_column"].values
        return int((abs(rows - rows.max() // 2) + abs(columns - columns.max() // 2)).argmin())
    labels, places = tokens["label"].values.tolist(), tokens["token_position"].values
    middle = (places.max() + 1) // 2
    return min(range(len(labels)), key=lambda token: (not labels[token].strip().isalnum(), abs(places[token] - middle)))


def _labels(run: xr.DataTree, name: str) -> dict[str, str]:
    record, dims, labels = analysis.record_at(run), analysis.QUANTITIES[name].dims, {}
    assert record is not None
    if "reader" in dims:
        readers = {"mean": "mean of all"} | {label: label for label in record["reader"].values.tolist()}
        reader = address.select("Reader", "reader", readers, width=140)
        if reader != "mean":
            labels["reader"] = reader
    if "source" in dims:
        depth = int(record["reader_depth"].sel(labels).max())
        labels["source"] = address.select("Source", "source", record["source"].values.tolist()[: depth + 1], width=130)
    return labels


def _text(run: Runs, name: str, step: int | None, labels: dict[str, str]) -> str:
    return tables.to_csv(dict.fromkeys(run, tokenwise.per_token(run, name, step, **labels).rename(value=name)))


def _ablations(view: PageContext, step: int | None) -> None:
    kinds = {found: found.replace("-", ", ") for run in view.runs.values() for found in effects.kinds(run)}
    if not kinds:
        caption = "None of the chosen runs stores one. This line does."
        parts.how_to("ablation", Section("Ablations", caption), python=NO_ABLATIONS)
        return
    with toolbar():
        kind = address.select("Ablation", "ablation", kinds, width=200)
        log = address.segments("Scale", "scale", parts.SCALES) == "log"
        having = {name: run for name, run in view.runs.items() if kind in effects.kinds(run)}
        runs, note_later_seeds = parts.side_by_side(view, having, ABLATED_AT_ONCE)
    data, look = partial(_effects, runs, kind, step), {"log": log, "colors": view.colors}
    with card("ablation", sections.ABLATION):
        chart("ablations", partial(plot.ablation, runs, kind, step, **look), data)
        parts.note_other_texts(partial(effects.each_ablation, runs, kind, step))
        note_later_seeds()
    if kind != "alpha":
        with card("effect", sections.WEIGHT_AGAINST_EFFECT):
            chart("weight-against-effect", partial(plot.weight_against_effect, runs, kind, step, **look), data)


def _effects(runs: Runs, kind: str, step: int | None) -> str:
    return tables.to_csv(effects.each_ablation(runs, kind, step))
