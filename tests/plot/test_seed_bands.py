"""Seeds that do not have values at the same steps."""

import numpy as np
import pytest
from oracles import ours, tokens
from planted import run_of

import attnres_lens as al


@pytest.fixture(scope="module")
def block():
    return al.capture(ours(), tokens())


def seeds_logging(block, *curves):
    return {
        f"m-seed{seed}": run_of({0: block, 100: block}, {"loss": curve}, config={"seed": seed})
        for seed, curve in enumerate(curves)
    }


def mean_and_legend(figure):
    (line,) = [trace for trace in figure.data if trace.showlegend and trace.name.startswith("m ·")]
    return dict(zip(line.x, line.y, strict=True)), [trace.name for trace in figure.data if trace.showlegend][1:]


def test_seeds_at_different_intervals_are_drawn_at_all_their_steps(block):
    steps = ([*range(0, 100, every), 100] for every in (7, 11))
    curves = [{step: 5.4 if step == 0 else 3.2 for step in own} for own in steps]
    mean, notes = mean_and_legend(al.plot.loss(seeds_logging(block, *curves), seeds=True))
    assert set(mean) == set(curves[0]) | set(curves[1]) and notes == []
    assert [mean[step] for step in mean if step >= 11] == pytest.approx([3.2] * (len(mean) - 2))


@pytest.mark.parametrize("ending", [{}, {20: np.nan}, {20: np.inf}])
def test_a_lost_seed_leaves_the_mean_and_is_named(block, ending):
    runs = seeds_logging(block, {0: 4, 10: 3, 20: 2}, {0: 6, 10: 5, 20: 4}, {0: 8, 10: 7} | ending)
    mean, notes = mean_and_legend(al.plot.loss(runs, seeds=True))
    assert mean == {0: 6, 10: 5, 20: 3} and notes == ["m-seed2 has no value after step 10, and leaves the mean"]


def test_a_diverged_seed_does_not_blank_a_profile(block):
    runs = {f"m-seed{seed}": block.assign_attrs(config={"seed": seed}) for seed in (0, 1)}
    runs["m-seed1"] = runs["m-seed1"].assign(param_grad_norm=block["param_grad_norm"] * np.nan)
    figure = al.plot.profile(runs, "param_grad_norm", seeds=True)
    mean, notes = mean_and_legend(figure)
    np.testing.assert_array_equal(list(mean.values()), block["param_grad_norm"])
    assert "m-seed1 has no value, and is left out of the mean" in notes


def test_tokens_seen_come_from_the_seed_that_has_the_step(block):
    def seed(number, steps):
        return run_of({step: block.assign(tokens_seen=8.0 * step) for step in steps}, config={"seed": number})

    figure = al.plot.history(
        {"m-0": seed(0, (0, 6)), "m-1": seed(1, (0, 2, 6))}, "growth", along="tokens_seen", seeds=True
    )
    assert list(mean_and_legend(figure)[0]) == [0, 16, 48]
