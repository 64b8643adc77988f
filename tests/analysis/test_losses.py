"""Which scalar is the loss, and at which step runs are compared by it."""

import numpy as np
import pytest
from oracles import ours, tokens
from planted import run_of

import attnres_lens as al
from attnres_lens.analysis import findings, group_seeds, scorecard, with_loss_name
from attnres_lens.analysis.losses import loss_names
from attnres_lens.reporting import overview, report


@pytest.fixture(scope="module")
def block():
    return al.capture(ours(), tokens())


@pytest.fixture(scope="module")
def standard():
    return al.capture(ours("standard"), tokens())


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        ("aux_loss eval_aux_loss z_loss loss eval_loss loss_scale", "eval_loss loss"),
        ("train/router_z_loss val/load_balancing_loss eval/auxLoss best_val_loss", ""),
        ("test_loss train_loss loss val/loss", "val/loss test_loss loss train_loss"),
        ("eval_contrastive_loss train/lm_loss", "train/lm_loss"),
        ("wiki_loss mtp_loss entropy_loss glossary", "wiki_loss"),
        ("loss_metrics/global_max_loss loss_metrics/global_avg_loss", "loss_metrics/global_avg_loss"),
    ],
)
def test_side_terms_are_never_the_loss(block, logged, expected):
    assert loss_names(run_of({9: block}, {name: {9: 1} for name in logged.split()})) == expected.split()


@pytest.mark.slow
def test_the_table_the_figures_and_the_scorecard_agree_on_the_loss(block, standard, tmp_path):
    def scalars(loss, other):
        return {"eval_aux_loss": {9: other}, "eval_loss": {0: 5, 9: loss}, "score": {0: 7, 9: other}}

    runs = {
        "a": run_of({0: block, 9: block}, scalars(2, 0.9)),
        "s": run_of({0: standard, 9: standard}, scalars(3, 0.1)),
    }
    named = with_loss_name(runs, "score")
    for chosen, curve, verdict in [(runs, [5, 2], "holds"), (named, [7, 0.9], "does not hold")]:
        assert overview.describe(chosen["a"])["loss"] == f"{curve[-1]:.4f}"
        assert scorecard(chosen)["verdict"].sel(claim="lower loss").item() == verdict
        assert [list(trace.y) for trace in al.plot.loss(chosen["a"]).data] == [curve]
        assert [list(trace.y) for trace in al.plot.dynamics(chosen["a"]).select_traces({"xaxis": "x"})] == [curve]
    assert "By score." in report(runs, tmp_path / "r.html", loss_name="score").read_text("utf-8")
    assert "loss_name" not in runs["a"].attrs
    with pytest.raises(al.InputError, match=r"'scores'.*eval_loss, score"):
        with_loss_name(runs, "scores")


def test_an_infinite_logged_loss_is_a_finding(block):
    run = run_of({0: block, 9: block}, {"cost": {3: 1, 4: np.inf, 5: 1}, "best_loss": {0: np.inf}}, loss_name="cost")
    assert findings(run)["text"].values.tolist() == ["The logged cost was first infinite at step 4."]
    assert not findings(run, step=3).sizes["finding"]


def test_numbers_are_headed_by_the_step_that_they_are_of(block, standard):
    runs = {"a": run_of({0: block, 14: block, 28: block}, {"loss": {14: 3, 20: 2}}), "s": run_of({5: standard})}
    assert scorecard(runs, step=20)["step"].item() == 14
    row = overview.describe(runs["a"], step=20)
    assert (row["step"], row["loss"], row["kind of loss"]) == ("14", "2.0000", "loss at step 20")


def test_keeping_tokens_does_not_split_seeds_or_void_their_held_out_loss(block, standard):
    def seed(record, number, loss):
        config = {"seed": number, "per_token": number == 1, "text_digest": "t", "seq_len": 8, "held_out_sequences": 4}
        return run_of({9: record}, {"held_out_loss": {9: loss}}, config=config, data={"digest": f"probe {number}"})

    runs = {f"a{number}": seed(block, number, 2 + number / 100) for number in (0, 1)}
    runs |= {f"s{number}": seed(standard, number, 3) for number in (0, 1)}
    assert group_seeds(runs) == {"a": ["a0", "a1"], "s": ["s0", "s1"]}
    card = scorecard(runs).sel(model="a")
    assert card["verdict"].values[:2].tolist() == ["holds", "cannot tell"]
    assert card["value"][0] == pytest.approx(2.005) and "different text" in card["evidence"][1].item()
