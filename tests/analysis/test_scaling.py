import numpy as np
import pytest
from scipy import stats

import attnres_lens as al
from attnres_lens.analysis import compute_multiplier, cost_table, fit_scaling

# The paper's table, with compute in PFLOP/s-days.
COMPUTE = 6 * np.array([194, 241, 296, 436, 528]) * 1e6 * np.array([38.7, 45.4, 62.1, 87.9, 119.0]) * 1e9 / 8.64e19
STANDARD, BLOCK = [1.931, 1.895, 1.829, 1.766, 1.719], [1.909, 1.875, 1.809, 1.746, 1.693]


def test_the_papers_table_gives_the_derived_fits_and_multiplier():
    standard, block = fit_scaling(COMPUTE, STANDARD), fit_scaling(COMPUTE, BLOCK)
    assert [round(float(fit["coefficient"]), 3) for fit in (standard, block)] == [1.862, 1.841]
    assert [round(float(fit["exponent"]), 4) for fit in (standard, block)] == [-0.0549, -0.0565]
    assert round(float(compute_multiplier(standard, block)["multiplier"]), 2) == 1.28


def test_the_intervals_are_those_of_a_regression_in_log_space():
    fit, line = fit_scaling(COMPUTE, STANDARD), stats.linregress(np.log(COMPUTE), np.log(STANDARD))
    slope = stats.t.interval(0.95, 3, line.slope, line.stderr)
    intercept = stats.t.interval(0.95, 3, line.intercept, line.intercept_stderr)
    np.testing.assert_allclose([fit["exponent_low"], fit["exponent_high"]], slope)
    np.testing.assert_allclose([fit["coefficient_low"], fit["coefficient_high"]], np.exp(intercept))


@pytest.mark.slow
def test_the_multipliers_interval_covers_a_planted_one():
    random, compute = np.random.default_rng(0), np.geomspace(1, 100, 12)
    covered = []
    for _ in range(150):
        fits = [
            fit_scaling(compute, 3 * (saving * compute) ** -0.1 * random.lognormal(0, 0.01, 12)) for saving in (1, 1.5)
        ]
        found = compute_multiplier(*fits, compute=30)
        covered.append(found["multiplier_low"] < 1.5 < found["multiplier_high"])
    assert 0.92 <= np.mean(covered) < 1


def test_what_the_points_cannot_tell_is_not_claimed():
    two, block = fit_scaling([1, 10], [2, 1]), fit_scaling(COMPUTE, BLOCK)
    assert float(two["exponent"]) == pytest.approx(-np.log10(2)) and np.isnan(two["exponent_low"])
    assert np.isnan(compute_multiplier(two, block)["multiplier_low"])
    flat = compute_multiplier(fit_scaling([1, 2, 4, 8], [2, 2.2, 1.8, 1.99]), block)
    assert (flat["multiplier_low"], flat["multiplier_high"]) == (0, np.inf)
    assert np.isnan(compute_multiplier(fit_scaling([1, 2, 4], [1, 2, 3]), block)["multiplier"])


@pytest.mark.parametrize(
    ("compute", "loss", "cause"),
    [
        ([1, 2], [1, np.nan], "point 1 is nan"),
        ([0, 2], [2, 1], "point 0 is 0"),
        ([1, 2, 3], [2, 1], "got 3 and 2"),
        ([5, 5], [2, 1], "two different"),
        ([[1, 2]], [[2, 1]], "flat list"),
        (["a"], [1], "numbers"),
    ],
)
def test_points_that_cannot_be_fitted_are_named(compute, loss, cause):
    with pytest.raises(al.InputError, match=cause):
        fit_scaling(compute, loss)


def test_the_cost_table_gives_the_papers_figures():
    table = cost_table(n_sublayers=128, d_model=7168, block_size=16, tokens=128 * 1024)
    assert (table["memory_traffic"] / 7168).round(1).values.tolist() == [3, 5.5, 24, 34]
    assert round(float(table["block_memory"].sel(scheme="block")) / 1e9) == 15
    assert not table["pipeline_traffic"].any()
    assert [list(trace.y) for trace in al.plot.costs(table).data] == [list(table[name]) for name in list(table)[:2]]
    with pytest.raises(al.InputError, match="block_size"):
        cost_table(n_sublayers=8, d_model=8, block_size=0)


def test_pipeline_traffic_equals_a_count_of_the_hand_overs():
    ranks, virtual, held, naive, cached = 4, 3, {}, 0, 0
    for stage in range(1, ranks * virtual):  # each stage makes one block, so this one needs `stage` of them
        naive += stage
        cached += stage - held.get(stage % ranks, 0)
        held[stage % ranks] = stage
    table = cost_table(n_sublayers=24, d_model=10, block_size=2, ranks=ranks, virtual_stages=virtual)
    block = table.sel(scheme="block")
    assert (block["pipeline_traffic"], block["cached_pipeline_traffic"]) == (10 * naive, 10 * cached)


def test_the_figure_shows_the_points_and_the_law():
    figure = al.plot.scaling({"<b>": fit_scaling(COMPUTE, STANDARD)}, unit="PFLOP/s-days")
    band, line, points = figure.data
    assert list(points.y) == STANDARD and line.name.startswith("&lt;b&gt;: 1.862")
    np.testing.assert_allclose(line.y, 1.862 * line.x**-0.0549, rtol=1e-3)
    assert (band.y[:40] < line.y).all() and (band.y[:39:-1] > line.y).all()
