"""The audit, on ports with planted faults and on published models."""

import json

import pytest
from oracles import ours, tokens
from zoo.families import FAMILIES
from zoo.ports import VOCAB, make_port

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.models import ModelConfig, Transformer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

IDS = tokens(2, 6, vocab=VOCAB)
FAULTS = {
    None: [],
    "sum": ["no_final_mix"],
    "last_sublayer": ["no_final_mix"],
    "last_block": ["head_sees_last_block"],
    "twice": ["embedding_counted_twice"],
    "twice_in_block": ["embedding_counted_twice"],
    "folded": ["embedding_in_first_block"],
    "cumulative": ["cumulative_sources"],
    "normalised": ["normalised_values"],
    "static": ["token_independent"],
    "unread": ["unread_sources"],
    "sigmoid": ["not_softmax"],
}


def names(report):
    return [departure.name for departure in report.departures]


@pytest.mark.parametrize("norm", ["module", "fused"])
@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_departure_is_caught_and_nothing_else(fault, block_size, norm):
    report = al.audit(make_port(block_size, fault, norm=norm, random=False), IDS, fresh=True)
    assert names(report) == (["softmax_unproved"] if (fault, norm) == ("sigmoid", "fused") else FAULTS[fault])
    assert report.ok == (fault is None)
    scheme = {"static": "static", "cumulative": "other", "sigmoid": "other"}.get(fault)
    assert report.scheme == (scheme or ("full" if block_size == 1 else "block"))


def test_random_queries_depart_only_in_a_model_said_to_be_fresh():
    assert al.audit(make_port(), IDS).ok
    assert names(al.audit(make_port(), IDS, fresh=True)) == ["not_uniform"]


@pytest.mark.parametrize("fault", ["halved", "attention_only"])
def test_other_mixing_is_not_passed_or_misnamed(fault):
    assert names(al.audit(make_port(3, fault), IDS)) == ["not_softmax"]


@pytest.mark.parametrize("inputs", [[0] * 16, [3]])
def test_a_dummy_input_does_not_make_a_model_static(inputs):
    assert al.audit(make_port(norm="fused"), inputs).ok


def test_the_evidence_has_the_numbers():
    assert "[0.4, 0.2, 0.2, 0.2]" in str(al.audit(make_port(3, "twice"), IDS)).replace("\n    ", " ")
    assert "coefficient of mlp.1 is 0" in str(al.audit(make_port(3, "unread"), IDS))


@pytest.mark.parametrize(("residual", "size"), [("standard", None), ("full", 1), ("block", 4)])
def test_our_models_pass_clean(residual, size):
    fresh = Transformer(ModelConfig(residual=residual, n_layers=3))
    for report in (al.audit(fresh, "some text", fresh=True), al.audit(ours(residual, block_size=4), "some text")):
        assert (report.scheme, report.block_size, report.departures, report.notes) == (residual, size, (), ())


def test_what_cannot_be_measured_is_said():
    report = al.audit(ours(n_layers=10, d_model=32), "some text")
    assert report.ok and "final could not be measured" in report.notes[0]


@pytest.mark.parametrize(
    ("name", "scheme", "size", "departures"),
    [
        ("gpt_neox", "standard", None, []),
        ("granite", "scaled", None, []),
        ("attn-res (full)", "full", 1, ["no_final_mix"]),
        ("attn-res (block)", "block", 4, ["no_final_mix"]),
        ("inkling2", "block", 4, ["normalised_values", "scaled_logits"]),
        ("deepseek_v4", "other", None, ["not_softmax"]),
        ("x-transformers (aggregated)", "other", None, ["no_final_mix", "cumulative_sources"]),
    ],
)
def test_published_implementations(name, scheme, size, departures):
    report = al.audit(*FAMILIES[name].make())
    assert (report.scheme, report.block_size, names(report)) == (scheme, size, departures)


def test_the_command_can_guard_a_build(capsys):
    assert main(["audit", "zoo.ports:faulty", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["scheme"], report["departures"][0]["name"]) == (False, "block", "no_final_mix")
    assert main(["audit", "zoo.ports:sound", "--fresh", "--expect", "block", "--show-wiring"]) == 0
    assert "al.Reader('final', 'last.norm'" in capsys.readouterr().out
    assert main(["audit", "zoo.ports:sound", "--expect", "full"]) == 1
    assert main(["audit", "zoo.ports:missing"]) == 2
    assert main(["audit", "zoo.ports:Attention"]) == 2  # it crashes, which is no verdict
