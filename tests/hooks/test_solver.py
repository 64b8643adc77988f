"""The solver, on planted coefficients."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnres_lens.hooks.measure.solver import check_heads, solve


def planted(n_sources=6, width=64, n_tokens=40, noise=0.0):
    sources = (
        torch.randn(n_sources, n_tokens, width, dtype=torch.float64) * torch.logspace(-1, 1, n_sources)[:, None, None]
    )
    truth = (0.5 + torch.rand(n_tokens, n_sources, n_sources, dtype=torch.float64)).tril()
    readers = torch.einsum("trs,std->rtd", truth, sources)
    return sources, readers + noise * torch.randn_like(readers), truth


@given(n_sources=st.integers(1, 30), n_tokens=st.integers(1, 70))
def test_planted_coefficients_are_recovered(n_sources, n_tokens):
    sources, readers, truth = planted(n_sources, n_tokens=n_tokens)
    fit = solve(list(sources), list(readers), range(1, n_sources + 1))
    np.testing.assert_allclose(fit.coefficient, truth, atol=1e-7)
    assert fit.unexplained.max() < 1e-9


def test_standard_errors_are_calibrated():
    sources, readers, truth = planted(width=256, n_tokens=400, noise=0.01)
    fit = solve(list(sources), list(readers), range(1, 7))
    scores = ((fit.coefficient - truth) / fit.error)[truth > 0]
    assert 0.85 < scores.std() < 1.1


def test_exactly_the_zero_and_parallel_sources_are_unknown():
    sources, _, truth = planted()
    sources[1], sources[4] = 0, 3 * sources[2]
    fit = solve(list(sources), list(torch.einsum("trs,std->rtd", truth, sources)), range(1, 7))
    assert fit.coefficient[:, -1].isnan().all(0).tolist() == [False, True, True, False, True, False]
    np.testing.assert_allclose(fit.coefficient[:, -1, [0, 3, 5]], truth[:, -1, [0, 3, 5]], atol=1e-6)
    np.testing.assert_allclose(fit.coefficient[:, 3, 2], truth[:, 3, 2], atol=1e-6)


def test_a_diverged_source_spoils_only_later_readers():
    sources, readers, truth = planted()
    sources[3, :, 5] = torch.inf
    fit = solve(list(sources), list(readers), range(1, 7))
    np.testing.assert_allclose(fit.coefficient[:, :3], truth[:, :3], atol=1e-7)
    assert fit.finite.all(0).tolist() == [True] * 3 + [False] * 3
    assert fit.coefficient[:, 3:, :4].isnan().all()


def test_sixteen_spare_channels_are_needed():
    sources, readers, truth = planted(width=20)
    fit = solve(list(sources), list(readers), range(1, 7))
    np.testing.assert_allclose(fit.coefficient[:, :4], truth[:, :4], atol=1e-7)
    assert fit.coefficient[:, 4:, :5].isnan().all()
    assert fit.unexplained[:, 4:].isnan().all()


def test_a_missing_source_is_left_over():
    sources, readers, _ = planted(width=512)
    fit = solve(list(sources[:-1]), [readers[-1]], [5])
    earlier = sources[:-1].permute(1, 2, 0)
    best = earlier @ torch.linalg.lstsq(earlier, readers[-1][..., None]).solution
    least = (readers[-1] - best[..., 0]).norm(dim=-1) / readers[-1].norm(dim=-1)
    # Weighted channels cannot beat the plain least-squares residual, and should stay near it.
    assert (least <= fit.unexplained[:, 0]).all() and (fit.unexplained[:, 0] < 1.1 * least).all()


@pytest.mark.parametrize("normed", [False, True])
def test_part_along_is_each_sources_share_of_the_reader(normed):
    sources, readers, truth = planted()
    expected = truth * torch.einsum("std,rtd->trs", sources, readers) / readers.square().sum(-1).T[..., None]
    seen = torch.nn.functional.layer_norm(readers, readers.shape[-1:]) if normed else readers
    fit = solve(list(sources), list(seen), range(1, 7), normed=[normed] * 6)
    np.testing.assert_allclose(fit.part_along, expected, atol=1e-7)


def test_part_along_counts_each_head_by_its_own_weights():
    sources, weights = torch.randn(3, 5, 2, 20, dtype=torch.float64), torch.rand(5, 2, 3, dtype=torch.float64)
    parts = torch.einsum("ths,sthd->sthd", weights, sources).flatten(2)
    reader = parts.sum(0)
    fit = check_heads(2, list(sources.flatten(2)), [reader], [3], {0: weights.flatten(0, 1)})
    np.testing.assert_allclose(fit.part_along[:, 0], ((parts * reader).sum(-1) / reader.square().sum(-1)).T, atol=1e-9)
