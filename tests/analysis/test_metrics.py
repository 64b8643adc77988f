import numpy as np
import pytest
import torch
import xarray as xr
from oracles import gpt2, ours, tokens
from scipy import spatial, stats

import attnres_lens as al
from attnres_lens.analysis import QUANTITIES, drift, history, measure
from attnres_lens.models import ModelConfig, Transformer

OF_WEIGHTS = ["share", "ratio_to_uniform", "locality", "embedding_weight", "far_skips", "look_back", "preference"]
OF_WEIGHTS += ["sink", "token_dependence"]
nan = np.nan

#: Six sublayers in blocks of two. The readers see 1, 2, 2, 3, 3, 4 and 4 blocks.
PLANTED = np.array(
    [
        [1.0, nan, nan, nan],
        [0.2, 0.8, nan, nan],
        [0.6, 0.4, nan, nan],
        [0.1, 0.2, 0.7, nan],
        [0.5, 0.3, 0.2, nan],
        [0.1, 0.2, 0.3, 0.4],
        [0.4, 0.3, 0.2, 0.1],
    ]
)


@pytest.fixture(scope="module")
def block():
    return al.capture(ours(), tokens(), per_token=True)


@pytest.fixture(scope="module")
def standard():
    return al.capture(ours("standard"), tokens())


def planted(record, **arrays):
    return record.assign({name: record[name].copy(data=np.asarray(values, float)) for name, values in arrays.items()})


@pytest.mark.parametrize(
    ("name", "expected", "uniform"),
    [
        ("locality", [0.8, 0.4, 0.7, 0.2, 0.4, 0.1], [1 / 2, 1 / 2, 1 / 3, 1 / 3, 1 / 4, 1 / 4]),
        ("embedding_weight", [0.2, 0.6, 0.1, 0.5, 0.1, 0.4], [1 / 2, 1 / 2, 1 / 3, 1 / 3, 1 / 4, 1 / 4]),
        ("far_skips", [0, 0, 0, 0, 0.2, 0.3], [0, 0, 0, 0, 1 / 4, 1 / 4]),
        ("preference", [0.3, 0.1, 0.7 - 1 / 3, 0.5 - 1 / 3, 0.2, 0.2], [0] * 6),
        ("look_back", [1.2, 3 / 1.4, 2.1 / 1.2, 5.2 / 1.5, 4.3 / 1.5, 7.8 / 1.6], [1.5, 2, 2.5, 3, 3.5, 4]),
    ],
)
def test_a_planted_alpha_gives_the_known_answer(block, name, expected, uniform):
    found = measure(planted(block, alpha=PLANTED), name)
    np.testing.assert_allclose(found, [nan, *expected], atol=1e-12)
    np.testing.assert_allclose(found["uniform"], [nan, *uniform], atol=1e-12)


def test_planted_ratios_shares_and_sinks(block):
    record = planted(block, alpha=PLANTED)
    ratios = PLANTED * np.array([1, 2, 2, 3, 3, 4, 4])[:, None]
    np.testing.assert_allclose(measure(record, "ratio_to_uniform", by="block"), ratios)
    np.testing.assert_allclose(measure(record, "share")[3], np.array([0.1, 0.2, 0.2, 0.7, nan, nan, nan]) / 1.2)
    np.testing.assert_allclose(measure(record, "share", by="block")[3], np.array([0.1, 0.4, 0.7, nan]) / 1.2)
    sinks = [ratios[1:, 0].mean(), ratios[3:, 1].mean(), ratios[5:, 2].mean(), nan]
    np.testing.assert_allclose(measure(record, "sink", by="block"), sinks)
    np.testing.assert_allclose(measure(record, "alpha", by="source")[4], [0.5, 0.3, 0.3, 0.2, 0.2, nan, nan])


def test_the_split_by_kind_leaves_out_the_reader_without_a_choice(block):
    found = measure(planted(block, alpha=PLANTED), "embedding_weight", by="kind")
    assert found["kind"].values.tolist() == ["all", "attn", "mlp", "final"]
    np.testing.assert_allclose(found, [1.9 / 6, 0.55, 0.4 / 3, 0.4])
    np.testing.assert_allclose(found["uniform"], [13 / 36, 5 / 12, 13 / 36, 1 / 4])


def test_entropy_and_token_dependence_follow_from_each_tokens_weights(block):
    per_token = np.nan_to_num(block["token_alpha"].values)[:, 1:]
    entropy = stats.entropy(per_token, axis=-1).mean(0)
    np.testing.assert_allclose(measure(block, "entropy")[1:], entropy, rtol=1e-5)
    np.testing.assert_allclose(measure(block, "effective_blocks")[1:], np.exp(entropy), rtol=1e-5)
    np.testing.assert_allclose(measure(block, "effective_blocks")["uniform"], [nan, 2, 2, 3, 3, 4, 4])
    np.testing.assert_allclose(measure(block, "token_dependence")[1:], per_token.std(0).sum(-1), rtol=1e-5)


def test_a_run_without_alpha_is_weighed_by_the_size_of_its_coefficients(standard):
    mixing, spread = standard["mixing"].values.copy(), standard["mixing_std"].values.copy()
    mixing[3, :4], spread[3, :4], mixing[4, 1] = [2, -1, 3, 4], [0, 1, 1, 0.5], nan
    record = planted(standard, mixing=mixing, mixing_std=spread)
    expected = {"locality": 0.4, "far_skips": 0.1, "look_back": 2.1, "token_dependence": 0.25}
    for name, value in expected.items():
        np.testing.assert_allclose(measure(record, name)[3:5], [value, nan], err_msg=name)
    assert np.isnan(measure(record, "locality", by="kind").sel(kind=["all", "attn"])).all()


@pytest.mark.parametrize(("residual", "n_layers"), [("block", 1), ("block", 16), ("full", 5), ("standard", 5)])
def test_uniform_weights_show_no_preference_at_any_depth(residual, n_layers):
    model = Transformer(ModelConfig(residual=residual, n_layers=n_layers, block_size=3, d_model=48))
    record = al.capture(model, tokens(), grads=False)
    for name in OF_WEIGHTS + ["entropy", "effective_blocks"] * (residual != "standard"):
        found = measure(record, name)
        assert found.count() > 0
        np.testing.assert_allclose(found, found["uniform"], atol=1e-4, err_msg=name)
    np.testing.assert_allclose(measure(record, "ratio_to_uniform").sum("source"), range(1, 2 * n_layers + 2), 1e-4)
    np.testing.assert_allclose(measure(record, "look_back")[1:], np.arange(3, 2 * n_layers + 3) / 2, 1e-4)


def test_a_parallel_layers_own_attention_is_no_choice_of_its_mlp(standard):
    mixing, newest = standard["mixing"].values.copy(), standard["reader_newest"].values.copy()
    mixing[3, 3], newest[3] = 0, "mlp.0"
    record = planted(standard, mixing=mixing).assign_coords(reader_newest=("reader", newest))
    assert measure(record, "locality")[3] == pytest.approx(1 / 3, abs=1e-4)
    assert measure(record, "preference")[3] == pytest.approx(0, abs=1e-4)


def test_planted_growth_and_gradients(standard):
    stream = 3 * np.arange(1, 8)[:, None] ** np.array([0.5, 1, 0, -1])
    sums = np.array([99, 1, 4, 2, 6, 3, 5])[:, None].repeat(4, 1)
    record = planted(standard, input_rms=stream, block_rms=sums, param_grad_norm=[99, 1, 7, 0, 7, 0, 7])
    np.testing.assert_allclose(measure(record, "growth"), [0.5, 1, 0, -1], atol=1e-12)
    np.testing.assert_allclose(measure(record, "block_growth"), 6 / 4)
    assert measure(record, "gradient_evenness") == pytest.approx((1 / 3 + 1) / 2)
    np.testing.assert_array_equal(measure(record, "newest_contribution"), np.diag(record["contribution"]))
    np.testing.assert_array_equal(measure(record, "embedding_contribution"), record["contribution"][:, 0])


def test_the_geometry_of_queries(block):
    queries = np.random.default_rng(0).normal(size=block["query"].shape)
    queries[0] = 0
    record = planted(block, query=queries)
    np.testing.assert_allclose(measure(record, "query_norm"), np.linalg.norm(queries, axis=1))
    cosines = measure(record, "query_similarity")
    np.testing.assert_allclose(cosines[1:, 1:], 1 - spatial.distance.cdist(queries[1:], queries[1:], "cosine"))
    assert cosines.sel(other_reader="attn.0").isnull().all()


@pytest.mark.parametrize(
    ("config", "least", "most"),
    [
        ({"residual": "standard"}, 1, 1),
        ({"residual": "highway"}, 1, 1),
        ({"residual": "mhc", "n_streams": 2}, 2, 2),
        ({"residual": "mhc", "n_streams": 4}, 2, 4),
        ({"residual": "hc", "n_streams": 3}, 2, 3),
        ({"residual": "full"}, 7, 7),  # the largest square inside a triangle of 13
    ],
    ids=str,
)
def test_each_scheme_has_its_semiseparable_rank(config, least, most):
    model = ours(n_layers=6, **config).to(torch.float64)
    ranks = measure(al.capture(model, tokens(), per_token=True, grads=False), "semiseparable_rank")
    assert ranks.count() == 10 and least <= ranks.min() and ranks.max() <= most


def test_rank_is_not_raised_by_noise_and_is_unknown_with_an_unknown_cell(block):
    solved = al.capture(gpt2(n_layer=4), tokens(), per_token=True, grads=False)
    assert (measure(solved, "semiseparable_rank") == 1).all()
    left, right = np.random.default_rng(0).normal(size=(2, 10, 7, 2))
    mixing = np.where(np.tri(7), left @ right.transpose(0, 2, 1), nan)
    mixing[0, 3, 1] = nan
    np.testing.assert_array_equal(measure(planted(block, token_mixing=mixing), "semiseparable_rank"), [nan] + [2] * 9)


@pytest.mark.slow
def test_drift_and_settling_of_a_planted_path(standard, tmp_path):
    def moved(amount):
        """Every reader has moved this much of its weight from the newest source to the embedding."""
        mixing = np.where(np.tri(7), (1 - amount) * np.eye(7), nan)
        mixing[:, 0] += amount
        return planted(standard, mixing=mixing).drop_vars("fingerprint")

    path = {0: 0.0, 10: 0.78, 20: 0.5, 30: 0.75, 40: 0.82, 50: 0.8}
    run = al.open_run(al.save_run({step: moved(amount) for step, amount in path.items()}, tmp_path / "run.zarr"))
    found = drift(run)
    np.testing.assert_allclose(found["from_first"], list(path.values()))
    np.testing.assert_allclose(found["to_last"], [0.8, 0.02, 0.3, 0.05, 0.02, 0], atol=1e-12)
    assert found["settled_step"] == 30
    depth = run["depth"].to_dataset()
    both = drift({"moving": depth.sel(step=[0, 10, 20]), "still": xr.concat([moved(0.5)] * 3, depth["step"][:3])})
    assert both["settled_step"].isnull().all()
    np.testing.assert_allclose(history(run, "embedding_weight", kind="mlp"), list(path.values()))


@pytest.mark.slow
def test_every_quantity_is_the_same_from_a_record_a_run_and_many_runs(block, tmp_path):
    run = al.open_run(al.save_run({3: block, 5: planted(block, alpha=PLANTED).assign(fingerprint="b")}, tmp_path / "r"))
    for name in set(QUANTITIES) - set(al.schema.VARIABLES) | {"alpha", "input_rms", "loss", "token_alpha"}:
        expected = measure(block, name)
        assert expected.dims == QUANTITIES[name].dims
        np.testing.assert_allclose(history(run, name).sel(step=3), expected, rtol=1e-12, err_msg=name)
        np.testing.assert_allclose(measure({"a": run, "b": block}, name, 4), [expected] * 2, rtol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("localty", {}, "Closest: locality"),
        ("entropy", {}, "Only a softmax"),
        ("semiseparable_rank", {}, "per_token=True"),
        ("mixing", {"by": "layer"}, "by must be"),
        ("mixing", {"by": "kind"}, "is a matrix"),
        ("mixing", {"step": "last"}, "step must be"),
        (["mixing"], {}, "the name of a quantity"),
    ],
)
def test_what_cannot_be_measured_is_said(standard, name, options, cause):
    with pytest.raises(al.InputError, match=cause):
        measure(standard, name, **options)


def test_the_headline_of_a_record_that_lacks_readers():
    record = al.capture(ours(), tokens())
    numbers = al.analysis.headline(record.drop_sel(reader=["mlp.0", "final"]))
    assert numbers["max_output_rms"] == float(record["output_rms"].sel(stat="median").max())
    assert np.isnan(numbers.get("final_input_rms", np.nan))
