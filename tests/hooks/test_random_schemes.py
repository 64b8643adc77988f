"""On residual schemes drawn at random, each record is right or says that it is not."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracles import rms, tokens
from zoo.random_schemes import NORMS, SCHEMES, VOCAB, RandomScheme

import attnres_lens as al

pytestmark = pytest.mark.slow
IDS = tokens(2, 5, vocab=VOCAB)


def true_mixing(model, index):
    """Return one reader's coefficients as [token, source], or None if it is no weighted sum."""
    sources = torch.stack(model.sources[: index + 1]).double().flatten(1, 2)
    parts = model.readers[index].parts[: index + 1].double().flatten(1, 2)
    if model.scheme in ("postnorm", "stream gains"):
        return (parts.norm(dim=-1) / sources.norm(dim=-1)).T.numpy()
    coefficients = (parts * sources).sum(-1) / sources.square().sum(-1)
    is_weighted_sum = torch.allclose(coefficients[..., None] * sources, parts, atol=1e-4)
    return coefficients.T.numpy() if is_weighted_sum else None


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=6, phases=[Phase.generate])
@given(
    norm=st.sampled_from(NORMS),
    depth=st.integers(2, 6),
    block_size=st.integers(1, 3),
    side_head=st.booleans(),
    trained=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_a_record_is_right_or_says_that_it_is_not(scheme, norm, depth, block_size, side_head, trained, seed):
    torch.manual_seed(seed)
    model = RandomScheme(scheme, norm, depth, block_size, side_head, trained)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        record = al.capture(model, IDS, per_token=True)
    model(IDS)

    assert record["reader"].values.tolist() == [*(f"mlp.{layer}" for layer in range(depth)), "final"]
    output_rms = [rms(source).mean() for source in model.sources]
    np.testing.assert_allclose(record["output_rms"].sel(stat="mean"), output_rms, rtol=1e-5)
    for index, reader in enumerate(model.readers):
        row = record.isel(reader=index)
        found, expected = row["token_mixing"].values[:, : index + 1], true_mixing(model, index)
        is_hidden = bool(row["reader_normed"])
        if not is_hidden:
            assert float(row["input_rms"].sel(stat="mean")) == pytest.approx(float(rms(reader.value).mean()), rel=1e-5)
        if np.isnan(found).any():
            assert caught and np.isnan(found).all()
            assert scheme == "channel gate" or (scheme == "stream gains" and is_hidden)
            continue
        assert expected is not None
        if is_hidden:
            found, expected = found / found[:, :1], expected / expected[:, :1]
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)

        alpha = row["token_alpha"].dropna("block", how="all").values if "alpha" in record else np.empty((0, 0))
        if alpha.shape[1] > 1 and model.alphas:
            weights = model.alphas[index].flatten(1).T
            np.testing.assert_allclose(
                alpha, weights / weights.sum(1, keepdim=True) if is_hidden else weights, atol=1e-3
            )
        else:
            assert alpha.shape[1] <= 1 and (scheme != "softmax" or index == 0)
