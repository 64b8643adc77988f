import numpy as np
import pytest
import xarray as xr
from oracles import gpt2, ours, tokens

import attnres_lens as al
from attnres_lens.analysis import align, caveats, difference, group_seeds, history, measure, scorecard, seed_band
from attnres_lens.store import RunWriter
from attnres_lens.store.disk import CheckedStore


@pytest.fixture(scope="module")
def records():
    models = {
        "block": ours(),
        "full": ours("full"),
        "standard": ours("standard"),
        "deep": ours(n_layers=12, block_size=8),
    }
    return {name: al.capture(model, tokens()) for name, model in models.items()}


def over(record, steps, rate=1.0):
    """A run in memory, whose loss is its step."""
    copies = [record.assign(loss=float(step), tokens_seen=rate * step) for step in steps]
    return xr.concat(copies, xr.DataArray(list(steps), dims="step", name="step"))


def test_runs_are_aligned_by_step_or_by_tokens_seen(records):
    runs = {"slow": over(records["block"], [0, 10, 20, 30], 2), "fast": over(records["block"], [0, 4, 8, 12], 10)}
    assert align(runs, step=11)["loss"].values.tolist() == [10, 8]
    by_tokens = align(runs, tokens_seen=45)
    assert by_tokens["step"].values.tolist() == [20, 4] and by_tokens["run"].values.tolist() == ["slow", "fast"]
    assert by_tokens["alpha"].dims == ("run", "reader", "block")
    curves = history(runs, "loss")
    assert curves["step"].values.tolist() == [0, 4, 8, 10, 12, 20, 30]
    np.testing.assert_array_equal(curves["tokens_seen"].sel(step=10), [20, np.nan])
    with pytest.raises(al.InputError, match="how many tokens"):
        align(records, tokens_seen=5)


def test_differing_blocks_are_compared_by_source_and_what_a_run_lacks_is_nan(records):
    runs = {name: records[name] for name in ("standard", "block", "full")}
    joined = align(runs)
    assert "block" not in joined.dims and joined["alpha"].sel(run="standard").isnull().all()
    for name in ("block", "full"):
        np.testing.assert_allclose(joined["alpha"].sel(run=name), records[name]["mixing"], rtol=1e-6)
    assert joined["n_visible"].sel(reader="final").values.tolist() == [7, 4, 7]
    named = align(runs, names=["locality", "entropy"])
    np.testing.assert_allclose(named["locality_uniform"].sel(reader="final"), [1 / 7, 1 / 4, 1 / 7])
    beside_standard = measure({name: records[name] for name in ("standard", "block")}, "alpha")
    np.testing.assert_array_equal(beside_standard, [np.nan * records["block"]["alpha"], records["block"]["alpha"]])


def test_by_block_never_equates_blocks_of_different_sizes(records):
    with pytest.raises(al.InputError, match="blocks differ"):
        measure({name: records[name] for name in ("block", "full")}, "share", by="block")
    runs = {name: over(records[name], [0, 1]) for name in ("block", "full")}
    assert history(runs, "alpha", reader="final", block="embed").shape == (2, 2)
    with pytest.raises(al.InputError, match="other sources from run to run"):
        history(runs, "alpha", reader="final", block="block.2")


def test_depths_are_matched_by_kind_at_relative_depth_and_stay_in_order(records):
    joined = align({name: records[name] for name in ("block", "deep")})
    assert joined["reader"].values.tolist() == records["deep"]["reader"].values.tolist()
    own = ["embed", *(f"{kind}.{layer // 4}" for layer in range(12) for kind in ("attn", "mlp"))]
    assert joined["source_label"].sel(run="block").values.tolist() == own
    np.testing.assert_array_equal(
        joined["output_rms"], [records["block"]["output_rms"].sel(source=own), records["deep"]["output_rms"]]
    )
    assert joined["source_relative_depth"].values[[0, 12, -1]].tolist() == [0, 0.5, 1]


@pytest.mark.slow
def test_stored_runs_join_as_records_do_and_one_without_a_record_is_nan(records, tmp_path):
    stored = {name: al.open_run(al.save_run({1: record}, tmp_path / name)) for name, record in records.items()}
    for names in (["standard", "block"], ["full", "deep", "standard"]):
        expected = align({name: records[name] for name in names})
        joined = align({"empty": xr.DataTree()} | {name: stored[name] for name in names} | {"fresh": records["block"]})
        assert joined["mixing"].sel(run="empty").isnull().all()
        np.testing.assert_array_equal(joined["step"], [np.nan, *[1] * len(names), np.nan])
        for name in ("alpha", "input_rms"):
            np.testing.assert_array_equal(joined[name].sel(run=names), expected[name])


def test_full_minus_block_by_source_and_in_the_coarser_blocks(records):
    pair = {name: records[name] for name in ("full", "block")}
    full, block = (record["mixing"].values for record in pair.values())
    np.testing.assert_allclose(difference(pair, "alpha"), full - block, atol=1e-6)
    full, block = (mixing[-1] / mixing[-1].sum() for mixing in (full, block))
    expected = np.add.reduceat(full - block, [0, 1, 3, 5])
    np.testing.assert_allclose(difference(pair, "share", by="block").sel(reader="final"), expected, atol=1e-6)
    with pytest.raises(al.InputError, match="standard has no alpha"):
        difference({name: records[name] for name in ("full", "standard")}, "alpha")
    with pytest.raises(al.InputError, match="two runs"):
        difference(records, "mixing")


def test_runs_measured_in_different_ways_bring_a_warning(records):
    assert caveats(records | {"gpt2": al.capture(gpt2(), tokens())}) == []
    others = {
        "on different text": al.capture(ours(), tokens(seed=1)),
        "on different samples": al.capture(ours(), tokens(), tokens=4),
        "in different dtypes": al.capture(ours().double(), tokens()),
    }
    for cause, other in others.items():
        with pytest.warns(al.LensWarning, match=f"{cause}.*: a against b"):
            align({"a": records["block"], "b": other})


def test_only_runs_that_differ_in_a_stated_seed_alone_are_grouped(records):
    def run(name="block", **config):
        return records[name].assign_attrs(config=config)

    runs = {f"a-seed{seed}": run(seed=seed, lr=1, every=seed) for seed in (10, 11)}
    runs |= {"again": run(seed=10, lr=1), "other lr": run(seed=12, lr=2), "full": run("full", seed=13, lr=1)}
    runs |= {"x": run(), "y": run(), "seed0/b": run(train={"seed": 0}), "seed1/b": run(train={"seed": 1})}
    alone = {name: [name] for name in ("again", "other lr", "full", "x", "y")}
    assert group_seeds(runs) == {"a": ["a-seed10", "a-seed11"], "b": ["seed0/b", "seed1/b"]} | alone
    assert list(group_seeds({f"=1+1-seed{seed}": run(seed=seed) for seed in (0, 1)})) == ["=1+1"]


def test_a_band_is_the_range_over_seeds_and_a_lost_seed_is_not_skipped():
    values = xr.DataArray([[1, 1], [2, np.nan], [6, 3], [9, 9]], {"run": list("abcd")}, ("run", "step"))
    band = seed_band(values, {"three": ["a", "b", "c"], "one": ["d"]})
    np.testing.assert_array_equal(
        band[["mean", "low", "high"]].to_dataarray()[:, 0], [[3, np.nan], [1, np.nan], [6, np.nan]]
    )
    assert band["n_seeds"].values.tolist() == [3, 1]


@pytest.mark.slow
def test_only_the_records_asked_for_are_read(records, tmp_path, monkeypatch):
    monkeypatch.setattr("attnres_lens.store.table.CHUNK_BYTES", 8 * 7 * 7)  # one matrix a chunk, as in a deep model
    with RunWriter(tmp_path / "run.zarr") as writer:
        for step in range(20):
            writer.append(step, records["standard"][["mixing", "mixing_std", "status", "contribution", "tokens_seen"]])
    run, keys, read = al.open_run(writer.path), [], CheckedStore.get_sync
    monkeypatch.setattr(CheckedStore, "get_sync", lambda self, key, **rest: keys.append(key) or read(self, key, **rest))

    def matrices(result):
        found = sorted(key.removeprefix("depth/") for key in keys if key.endswith(".0.0"))
        keys.clear()
        return found, result

    assert matrices(measure(run, "locality", 7))[0] == ["mixing/c.7.0.0"]
    assert len(matrices(align(run, 7))[0]) == 4
    found, cell = matrices(history(run, "mixing", limit=4, reader="final", source="embed"))
    assert cell["step"].values.tolist() == [0, 8, 16, 19] and len(found) == 4


def contender(record, seed, loss, growth=1.0, slope=0.0, newest=None, entropy=None):
    """A record at step 9 with planted answers to the scorecard's questions."""
    depth = xr.DataArray(np.arange(7), dims="source")
    planted = {"loss": loss, "param_grad_norm": np.exp(-slope * depth)}
    planted["block_rms"] = xr.ones_like(record["block_rms"]) * xr.where(depth > 3, growth, 1)
    if newest is not None:
        n, place = record["n_visible"], xr.DataArray(np.arange(4), dims="block")
        planted["alpha"] = xr.where(place == n - 1, newest, (1 - newest) / (n - 1).clip(1)).where(place < n)
        planted["alpha_entropy"] = np.log(n) * xr.where(record["reader_kind"] == "mlp", entropy, 0.8)
    return record.assign(planted).assign_attrs(config={"seed": seed}).expand_dims(step=[9])


def verdicts(runs):
    return scorecard(runs)["verdict"].values[0].tolist()


def test_the_scorecard_follows_planted_answers(records):
    standard = contender(records["standard"], 0, 2.0, growth=2, slope=0.5)
    agreeing = contender(records["block"], 0, 1.8, newest=0.6, entropy=0.5)
    assert verdicts({"s": standard, "a": agreeing}) == ["holds"] * 6
    contrary = contender(records["block"], 0, 2.2, growth=3, slope=2, newest=0.1, entropy=0.95)
    assert verdicts({"s": standard, "a": contrary}) == ["does not hold"] * 4 + ["holds", "does not hold"]
    assert verdicts({"a": contender(records["block"], 0, 1, newest=0.98, entropy=0.78)})[4:] == [
        "does not hold",
        "cannot tell",
    ]
    card = scorecard({"s": standard, "a": agreeing}).sel(model="a", claim="lower loss")
    assert (card["baseline"], card["step"], card["value"], card["reference"]) == ("s", 9, 1.8, 2)


@pytest.mark.parametrize(("seeds", "test"), [([0, 1, 2], "ttest_rel"), ([3, 4, 5], "ttest_ind")])
def test_with_seeds_the_margin_is_a_t_interval(records, seeds, test):
    from scipy import stats

    theirs, ours_ = [2.0, 2.2, 2.1], [1.98, 2.17, 2.075]
    runs = {f"s{seed}": contender(records["standard"], seed, theirs[seed]) for seed in (2, 0, 1)}
    runs |= {f"a{seed}": contender(records["block"], seed, loss) for seed, loss in zip(seeds, ours_, strict=True)}
    card = scorecard(runs).sel(model="a", claim="lower loss")
    low, high = getattr(stats, test)(
        ours_, theirs, **{"equal_var": False} if test == "ttest_ind" else {}
    ).confidence_interval()
    assert card["margin"] == pytest.approx((high - low) / 2)
    assert card["verdict"] == ("holds" if high < 0 else "cannot tell")


@pytest.mark.slow
def test_the_scorecard_cannot_tell_from_runs_that_do_not_compare(records):
    model, standard = contender(records["block"], 0, 1.0), contender(records["standard"], 0, 2.0)
    cases = {
        "no standard run": standard.assign(mixing=standard["mixing"] * 0.5),
        "different text": standard.assign_attrs(data={"digest": "other"}),
        "same step": standard.assign_coords(step=[8]),
        "no match": standard.assign_attrs(model={"n_parameters": 10**6}),
        "finite held-out or probe loss": standard.assign(loss=standard["loss"] * np.nan),
        "for one seed": standard.assign(loss=standard["loss"] * 0.51),
    }
    for cause, other in cases.items():
        card = scorecard({"a": model, "s": other}).sel(model="a", claim="lower loss")
        assert card["verdict"] == "cannot tell" and cause in card["evidence"].item()
    untrained = {
        name: record.assign_coords(step=[0]).assign(train_grad_norm=0)
        for name, record in {"a": model, "s": standard}.items()
    }
    assert verdicts(untrained) == ["cannot tell"] * 6
    with pytest.raises(al.InputError, match="AttnRes run"):
        scorecard(standard)


def test_a_retrofit_is_no_further_difference_between_two_runs(records):
    model, standard = contender(records["block"], 0, 1.0), contender(records["standard"], 0, 2.0)
    model.attrs["config"] = model.attrs.get("config", {}) | {"attnres_retrofit": {"block_size": 2}}
    card = scorecard({"a": model, "s": standard}).sel(model="a", claim="lower loss")
    assert card["verdict"] == "holds" and "attnres_retrofit" not in card["evidence"].item()


def test_a_caveat_names_the_odd_runs_and_counts_the_rest():
    def on(text):
        return xr.Dataset(attrs={"measurement": {}, "data": {"digest": text}})

    runs = {"odd": on("other")} | {f"run{number}": on("same") for number in range(9)}
    assert caveats(runs) == ["These runs were measured on different text: odd against run0 and 8 others."]
