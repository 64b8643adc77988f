"""Tokens: the measured text in colour, one token's own mixing, and the ablations that a run stores."""

from functools import partial

import address
import markup
import streamlit as st
import xarray as xr
from cards import attempt, card, chart
from controls import PageContext, Runs, choose_step, toolbar

from attnres_lens import analysis, plot
from attnres_lens.analysis import effects, tokenwise
from attnres_lens.analysis.evaluation import inputs
from attnres_lens.reporting import sections, tables
from attnres_lens.reporting.sections import Section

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
        with card("text", Section("Tokens", "None of the chosen runs keeps its tokens. Either of these lines does.")):
            st.code(NO_TOKENS, language="python")
    # An ablation may come after the last record, so the slider's right end shows the latest of all.
    is_at_end = step is not None and step == analysis.steps(view.runs)[-1]
    _ablations(view, None if is_at_end else step)


def _tokens(runs: Runs, step: int | None) -> None:
    with toolbar():
        learning = next((key for key in runs if inputs(runs[key], "token_alpha") is not None), None)
        key = address.select("Run", "of", list(runs), learning, width=180)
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
    with card("text", Section("The measured text", f"{COLORS[name].caption} Click a token.")):
        draw = partial(plot.text, run, name, step, token=token, **labels)
        chart(
            "text", draw, partial(_text, run, name, step, labels), lambda point: address.write(token=point.get("first"))
        )
    with card(
        "matrix", Section("This token's own mixing", "The other pages show means over tokens. This is a single one.")
    ):
        data = partial(_of_token, run, "token_mixing", token, step)
        chart("token-matrix", partial(plot.token_matrix, run, token, step), data)
    if "token_logit_share" in known:
        caption = (
            "What each source adds directly to the logit of the predicted next token. Indirect paths are not in it."
        )
        with card("logit", Section("This token's logit, by source", caption)):
            data = partial(_of_token, run, "token_logit_share", token, step)
            chart("logit-shares", partial(plot.logit_shares, run, token, step), data)


def _word_near_middle(tokens: xr.Dataset) -> int:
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
    return tables.to_csv(tokenwise.per_token(run, name, step, **labels).rename(value=name))


def _of_token(run: Runs, name: str, token: int, step: int | None) -> str:
    return tables.to_csv(tokenwise.of_token(run, name, token, step))


def _ablations(view: PageContext, step: int | None) -> None:
    kinds = {found: found.replace("-", ", ") for run in view.runs.values() for found in effects.kinds(run)}
    if not kinds:
        with card("ablation", Section("Ablations", "None of the chosen runs stores one. This line does.")):
            st.code(NO_ABLATIONS, language="python")
        return
    with toolbar():
        kind = address.select("Ablation", "ablation", kinds, width=200)
        log = address.segments("Scale", "scale", {"log": "Log", "linear": "Linear"}) == "log"
    having = {name: run for name, run in view.runs.items() if kind in effects.kinds(run)}
    having = view.first_seeds(having)
    runs = dict(list(having.items())[:ABLATED_AT_ONCE])
    data, look = partial(_effects, runs, kind, step), {"log": log, "colors": view.colors}
    with card("ablation", sections.ABLATION):
        chart("ablations", partial(plot.ablation, runs, kind, step, **look), data)
        if len(runs) < len(having):
            markup.note(f"These are the first {len(runs)} of {len(having)} runs. Choose fewer to see the others.")
    if kind != "alpha":
        with card("effect", sections.WEIGHT_AGAINST_EFFECT):
            chart("weight-against-effect", partial(plot.weight_against_effect, runs, kind, step, **look), data)


def _effects(runs: Runs, kind: str, step: int | None) -> str:
    return tables.to_csv(effects.each_ablation(runs, kind, step))
