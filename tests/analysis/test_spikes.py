"""The rule for spikes and the verdict on them, on series and runs with planted answers."""

import re

import numpy as np
import pytest
import xarray as xr

import attnres_lens as al
from attnres_lens.analysis import findings
from attnres_lens.analysis.spike_rule import LOSS, find_spikes
from attnres_lens.analysis.step_history import peaks
from attnres_lens.store import RunWriter
from attnres_lens.store.spikes import StepRow, append_steps, append_table, step_table

PARTS = ["embed", "attn.0", "mlp.0", "head", "other"]
N = 300


def falling_loss(seed=0, n=N, noise=0.03):
    return (2 + 4 * np.exp(-np.arange(n) / 30)) * np.exp(noise * np.random.default_rng(seed).normal(size=n))


def run_with(loss, jumps=(), watched=True, **scalars):
    """Each of `jumps` is a step, a part, and the factor on that update."""
    n, draws = len(loss), np.random.default_rng(1)
    logged = {name: ("step", values) for name, values in {"loss": loss, **scalars}.items()}
    groups = {"scalars": xr.Dataset(logged, {"step": np.arange(n)})}
    updates, jump = 1e-3 * np.exp(0.1 * draws.normal(size=(n, len(PARTS)))), np.ones(n)
    for step, part, factor in jumps:
        updates[step, PARTS.index(part)] *= factor
        jump[step] = max(jump[step], factor)
    if watched:
        norms = np.ones((n, len(PARTS)))
        values = {"loss": loss, "grad_norm": norms, "model_grad_norm": np.full(n, 5**0.5)}
        groups["steps"] = step_table(np.arange(n), PARTS, values | {"update_ratio": updates, "update_jump": jump})
    return xr.DataTree.from_dict(groups)


def with_spike(factors, step=200):
    loss = falling_loss()
    loss[step : step + len(factors)] *= factors
    return loss


def found(run, step=None):
    table = findings(run, step).to_dataframe()
    return list(zip(table["kind"], table["step"], table["where"], strict=True))


@pytest.mark.parametrize("noise", [0, 0.003, 0.05, 0.5])
def test_a_falling_loss_a_warm_up_and_noise_are_no_spike(noise):
    steps = np.arange(20_000)
    for seed in range(3):
        loss = falling_loss(seed, len(steps), noise)
        loss[:40] *= np.linspace(0.25, 1, 40)  # it rises at first
        assert find_spikes(steps, loss, LOSS) == []
        assert find_spikes(steps[::100], loss[::100], LOSS) == []


def test_one_spike_is_one_finding_with_its_size_and_its_end():
    loss = with_spike([2, 1, 4, 3, 1, 2, 1.5, 1.3])
    (spike,) = findings(run_with(loss, watched=False)).to_dataframe().itertuples()
    assert (spike.kind, spike.step, spike.where) == ("loss_spike", 200, "")
    assert spike.value == pytest.approx(loss[202] / np.median(loss[185:200]))
    assert "recovered at step 208" in spike.text and "spikes=True" in spike.text
    assert found(run_with(loss), step=199) == []
    assert "had not recovered by step 203" in findings(run_with(loss), 203)["text"].item()


def test_a_loss_that_stays_up_can_spike_again():
    loss = falling_loss(n=900)
    loss[200:] *= 1.5
    loss[600] *= 2
    first, second = find_spikes(np.arange(900), loss, LOSS)
    assert (first.step, first.recovered_step, second.step, second.recovered_step) == (200, None, 600, 601)


def test_a_loss_below_zero_and_one_with_gaps():
    loss = with_spike([2]) - 5
    loss[::7], loss[50] = np.nan, 0
    assert [spike.step for spike in find_spikes(np.arange(N), loss, LOSS)] == [200]


def test_the_recorders_rule_sees_what_the_findings_see():
    loss = with_spike([1.5]).tolist()
    assert [step for step in range(N) if LOSS.is_spike(loss[:step], loss[step])] == [200]


@pytest.mark.parametrize(
    ("factors", "jumps", "where", "phrase"),
    [
        ([3, 2, 1.5], [(199, "mlp.0", 50)], "mlp.0", "It began in mlp.0"),
        ([3, 2, 1.5], [(199, "mlp.0", 50), (199, "other", 25)], "mlp.0", "It began in mlp.0"),
        ([3, 2, 1.5], [(197, "head", 30), (199, "mlp.0", 50)], "head", "at step 197"),
        ([3, 2, 1.5], [(194, "head", 12), (199, "mlp.0", 200)], "", "at step 194, and those of mlp.0 moved"),
        ([3, 2, 1.5], [(194, "embed", 5), (199, "mlp.0", 50)], "mlp.0", "at step 199"),
        ([3, 3, 3], [(194, "embed", 5)], "", "lasted for more than one batch"),
        ([3], [(194, "embed", 5)], "batch", "came from the batch"),
        ([3], [(199, "embed", 5)], "", "it lasted one batch"),
        ([3, 2, 1.5], [(step, "mlp.0", 5) for step in range(194, 200)], "mlp.0", "at step 194"),
        ([3, 2, 1.5], [(199, "mlp.0", 4), (199, "attn.0", 2.4), (199, "head", 2.4)], "", "jumped together"),
        ([3, 2, 1.5], [(199, "other", 50)], "other", "outside the sources"),
        ([1.13], [(199, "attn.0", 50)], "attn.0", "It began in attn.0"),
        ([3], [(200, "mlp.0", 50)], "batch", "came from the batch"),
        ([3, 2, 1.5], [(199, "mlp.0", 50), (199, "attn.0", 30)], "", "mlp.0, attn.0 jumped together"),
        ([3, 3, 3], [], "", "does not tell"),
        ([3], [(195, "mlp.0", 50)], "", "it lasted one batch"),
    ],
)
def test_the_verdict(factors, jumps, where, phrase):
    run = run_with(with_spike(factors), jumps)
    assert found(run) == [("loss_spike", 200, where)] and phrase in findings(run)["text"].item()


def test_no_batch_is_blamed_before_the_next_steps_are_known_or_without_the_updates():
    assert found(run_with(with_spike([3])), step=201) == [("loss_spike", 200, "")]
    assert found(run_with(with_spike([3]), [(199, part, np.nan) for part in PARTS])) == [("loss_spike", 200, "")]
    assert found(run_with(with_spike([3]), [(199, "mlp.0", np.nan)])) == [("loss_spike", 200, "")]


def test_a_part_that_stood_still_is_measured_against_the_others():
    frozen = [(step, "attn.0", 0) for step in range(199)]
    rounding = run_with(with_spike([3, 2]), [*frozen, (199, "attn.0", 0.1), (199, "mlp.0", 50)])
    assert found(rounding) == [("loss_spike", 200, "mlp.0")]
    thawed = run_with(with_spike([3, 2]), [*frozen, (199, "attn.0", 50)])
    assert found(thawed) == [("loss_spike", 200, "attn.0")]
    ratio = re.search(r"standstill and moved (\d+)×", findings(thawed)["text"].item())[1]
    assert int(ratio) == pytest.approx(50, rel=0.3)


def test_steps_without_an_update_hide_no_jump():
    skipped = [(step, part, 0) for step in range(N) if step % 4 != 3 for part in PARTS]
    assert found(run_with(with_spike([3]), [*skipped, (199, "mlp.0", 50)])) == [("loss_spike", 200, "mlp.0")]


def test_weights_are_not_blamed_for_a_wild_gradient_whose_loss_was_not_logged():
    loss = np.where(np.arange(N) % 5 == 0, with_spike([3] * 8), np.nan)
    run = run_with(loss, [(197, "head", 50)])
    assert found(run) == [("loss_spike", 200, "head")]
    run["steps"]["model_grad_norm"].values[197] *= 20
    assert found(run)[0] == ("loss_spike", 200, "") and "gradient spiked there" in findings(run)["text"].values[0]


def watched_in_part(loss, watched, logged_loss):
    """Return a run that has only the rows of the `watched` steps, and a logged loss where that is not NaN."""
    rows = run_with(loss)["steps"].to_dataset().isel(step=watched)
    scalars = xr.Dataset({"loss": ("step", logged_loss)}, {"step": np.arange(len(loss))}).dropna("step")
    return xr.DataTree.from_dict({"steps": rows, "scalars": scalars})


@pytest.mark.parametrize("watched", [np.r_[800:900], np.r_[800:2000], np.r_[0:100, 800:900], np.r_[800:860, 1900:2000]])
def test_a_run_that_was_watched_in_part_keeps_the_spikes_of_all_its_steps(watched):
    loss = falling_loss(n=2000)
    loss[400:410] *= 3
    loss[833] *= 3
    in_bits = np.where(np.arange(2000) % 10 == 0, loss / np.log(2), np.nan)  # no spike may come of the change
    run = watched_in_part(loss, watched, in_bits)
    assert found(run) == [("loss_spike", 400, ""), ("loss_spike", 833, "batch")]
    assert "it came from the batch" in al.plot.spike(run, 833).layout.annotations[0].text


def test_a_loss_that_was_logged_at_every_step_has_no_blind_spot_where_the_watching_begins():
    loss = with_spike([3])
    assert found(watched_in_part(loss, np.r_[197:N], loss)) == [("loss_spike", 200, "")]


def test_jumps_that_come_all_the_time_do_not_make_spikes_of_noise():
    restless = [(step, "embed", 20) for step in range(20, 5000, 20)]
    assert found(run_with(falling_loss(n=5000), restless)) == []


@pytest.mark.parametrize("step", [50, 150, 250])
def test_an_infinite_loss_is_found_once_in_watched_steps_and_around_them(step):
    loss = with_spike([np.inf], step)
    assert [finding[:2] for finding in found(watched_in_part(loss, np.r_[100:200], loss))] == [("non_finite", step)]


def test_a_jump_of_the_weights_alone_is_no_finding():
    assert found(run_with(falling_loss(), [(199, "mlp.0", 50)])) == []


def test_a_small_spike_of_the_gradient_counts_only_beside_one_of_the_loss():
    norms = np.ones(N)
    norms[[50, 100, 200, 204, 250]] = 46, 7, 7, 5, 60
    result = findings(run_with(with_spike([3] * 5), watched=False, grad_norm=norms)).to_dataframe()
    assert result[result["kind"] == "gradient_spike"][["step", "value"]].values.tolist() == [[200, 7], [250, 60]]


def test_only_the_largest_of_many_spikes_are_listed():
    loss = falling_loss(n=5000)
    loss[200::200] *= np.arange(2, 26)
    result = findings(run_with(loss, watched=False))
    assert result["step"].values.tolist() == list(range(3000, 5000, 200))
    assert "largest of 24 spikes" in result["text"].values[-1]


def test_the_figure_shows_each_part_against_its_own_level():
    run = run_with(with_spike([3, 2]), [(199, "mlp.0", 50)])
    figure = al.plot.spike({"<b>": run})
    loss, gradients, updates = figure.data
    assert list(loss.x) == list(range(170, 231)) and np.allclose(gradients.customdata, 1)
    row, column = np.unravel_index(np.argmax(updates.customdata), updates.customdata.shape)
    assert (updates.y[row], updates.x[column]) == ("mlp.0", 199)
    assert updates.customdata[row, column] == pytest.approx(50, rel=0.3)
    assert "&lt;b&gt; · step 200 · it began in mlp.0" in figure.layout.annotations[0].text
    assert len(al.plot.spike(run_with(with_spike([3]), watched=False)).data) == 1


def test_the_figure_sets_a_part_that_stood_still_against_the_others():
    run = run_with(with_spike([3, 2]))
    updates = run["steps"]["update_ratio"]
    updates.values[:] = 1e-3
    updates.loc[{"part": "mlp.0"}] = np.where(np.arange(N) == 199, 5e-2, 0)
    drawn = al.plot.spike(run).data[2]
    assert drawn.customdata[list(drawn.y).index("mlp.0")] == pytest.approx(np.where(drawn.x == 199, 50, 0))


def test_figures_and_records_that_cannot_be_had_are_refused():
    calm = run_with(falling_loss(), watched=False)
    for call, message in [
        (lambda: al.plot.spike(calm), "no spike"),
        (lambda: al.plot.spike(calm, 9000), "around step 9,000"),
        (lambda: al.plot.spike(calm, 5, around=10**6), "at most"),
        (lambda: al.plot.spike({"a": calm, "b": calm}), "one run"),
        (lambda: al.plot.every_step(calm), "spikes=True"),
        (lambda: al.analysis.spike_records(calm), "spikes=True"),
    ]:
        with pytest.raises(al.InputError, match=message):
            call()


@pytest.mark.slow
def test_a_long_run_is_drawn_from_peaks_that_keep_one_wild_step_until_it_is_rewound(tmp_path):
    def write(writer, steps, wild):
        sizes = {step: np.full(5, 9.0 if step == wild else 1.0) for step in steps}
        append_steps(writer, [StepRow(step, PARTS, 2.0, sizes[step], 1.0, sizes[step]) for step in steps])
        writer.commit()

    def wild_columns():
        greatest = peaks(al.open_run(path), "update_ratio", 40).max("part")
        assert len(greatest) <= 40
        return greatest["step"].values[greatest.values > 1].tolist()

    path = tmp_path / "run.zarr"
    with RunWriter(path) as writer:
        write(writer, range(3000), wild=None)
        write(writer, range(2990, 6000), wild=5000)
        assert al.open_run(path)["steps"]["step"].values.tolist() == list(range(6000))
        assert wild_columns() == [5119]  # the last step of its stretch of 512
        assert np.nanmax(al.plot.every_step(al.open_run(path)).data[2].customdata) == 9
        writer.rewind(5000)
        write(writer, range(5000, 6000), wild=5999)
        assert wild_columns() == [5999]


@pytest.mark.slow
@pytest.mark.parametrize("step", [511, 512, 513, 1100, 1590])
def test_the_peaks_that_spare_reading_a_long_run_hide_no_jump_and_nothing_that_is_not_finite(tmp_path, step):
    loss = np.full(1600, 2.0) * np.resize([1, 1.02], 1600)
    loss[step] = 2.15  # too small a rise for a spike, but for the jump before it
    rows = run_with(loss, [(step - 1, "mlp.0", 50)])["steps"].to_dataset()
    rows["model_grad_norm"].values[step + 1 :] = np.inf
    rows["update_ratio"].values[step, PARTS.index("head")] = np.inf
    with RunWriter(tmp_path / "run.zarr") as writer:
        append_table(writer, rows)
    assert found(al.open_run(writer.path)) == [("loss_spike", step, "mlp.0"), ("non_finite", step + 1, "head")]
