"""Merging keeps a bounded sample for the medians, and everything else exact."""

import numpy as np
import pytest
import torch
from oracles import last_record, next_token_loss, ours, paper_formula, rms, tokens

import attnres_lens as al
from attnres_lens.hooks.core.inputs import prepare
from attnres_lens.hooks.core.tensors import all_tensors, hook_gradient
from attnres_lens.hooks.measure import merging
from attnres_lens.hooks.measure.options import MeasureOptions
from attnres_lens.hooks.measure.probing import probe
from attnres_lens.hooks.recording.parallel.conversations import children_of, parent_of


def test_medians_are_of_the_smallest_keys_and_the_rest_is_of_all_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "MEDIAN_TOKENS", 11)
    model, ids = ours(), tokens(7, 5)
    with al.Recorder(model, tmp_path / "run.zarr", tokens=11, per_token=True) as rec, rec.step(0):
        for part in ids.split([1, 4, 2]):
            (next_token_loss(model, part) * len(part) / len(ids)).backward()
    record, sample = last_record(tmp_path / "run.zarr"), al.open_run(tmp_path / "run.zarr")["tokens"].isel(step=0)
    sampled = sample["token_sequence"].values.astype(int), sample["token_position"].values.astype(int)
    _, sources, _, _ = paper_formula(model, ids)
    assert record["n_tokens"] == ids.numel()
    for index, source in enumerate(sources):
        for name, values in (("output_rms", rms(source)), ("output_grad_rms", rms(source.grad) * ids.numel())):
            expected = [values.mean(), values[sampled].median(), values.max(), values[:, 0].mean()]
            found = record[name].isel(source=index).sel(stat=["mean", "median", "max", "first"])
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7, err_msg=name)
        for name, vectors in (("output_absmax_channel", source), ("output_grad_absmax_channel", source.grad)):
            assert record[name].isel(source=index) == int(vectors.abs().amax(dim=(0, 1)).argmax()), name


def test_folding_in_more_batches_takes_no_more_memory(monkeypatch):
    monkeypatch.setattr(merging, "MEDIAN_TOKENS", 25)
    model = ours()
    part = probe(model, [prepare(model, tokens(), None)], model.lens_wiring(), MeasureOptions()).measurement
    merged, sizes = part, []
    for _ in range(30):
        merged = merging.merge([merged, part], sample_size=16)
        sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in all_tensors(merged)))
    assert len(set(sizes[2:])) == 1 and merged.totals.n_real == 310


@pytest.mark.parametrize("n_ranks", [1, 2, 3, 7, 12, 512])
def test_the_tree_of_ranks_visits_each_once_and_in_order(n_ranks):
    def below(rank):
        assert all(parent_of(child) == rank for child in children_of(rank, n_ranks))
        return [rank, *(other for child in children_of(rank, n_ranks) for other in below(child))]

    assert below(0) == list(range(n_ranks)) and len(children_of(0, n_ranks)) <= 9


def test_a_gradient_is_whole_although_its_tensor_has_entered_a_wrapper():
    """A module's backward hook wraps its inputs, as FSDP2 and ZeRO 3 do, and later layers use the unwrapped tensor."""
    inner, seen = torch.nn.Identity(), []
    inner.register_full_backward_hook(lambda *_: None)
    inner.forward = lambda wrapped: hook_gradient(wrapped, seen.append) and 2 * wrapped
    embedding = torch.ones(3, 4, requires_grad=True).exp()[:2]
    (inner(embedding) + 5 * embedding).sum().backward()
    assert seen[0].unique().tolist() == [7]
