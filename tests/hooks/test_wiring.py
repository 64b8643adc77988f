"""Ports of AttnRes that nobody told the toolkit about, and wirings written by hand."""

import numpy as np
import pytest
import torch
from oracles import assert_same_record, gpt2, hooks_on, last_record, next_token_loss, rms, tokens
from zoo.ports import VOCAB, make_port

import attnres_lens as al
from attnres_lens.schema import Status

IDS = tokens(2, 5, vocab=VOCAB)


def assert_true_alpha(record, port, atol=1e-5):
    with torch.no_grad():
        port(IDS)
    for index, alpha in enumerate(port.alphas):
        np.testing.assert_allclose(record["token_alpha"][:, index, : alpha.shape[-1]], alpha.flatten(0, 1), atol=atol)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["module", "fused", "fused_layer", "functional"])
@pytest.mark.parametrize("layout", ["batch", "pos", "flat"])
@pytest.mark.parametrize("block_size", [1, 3])
def test_alpha_is_recovered_in_any_layout_and_behind_any_norm(block_size, layout, norm):
    port = make_port(block_size, layout=layout, norm=norm)
    record = al.capture(port, IDS, per_token=True)
    assert_true_alpha(record, port)
    assert record.attrs["wiring"]["block_size"] == block_size
    assert record["source"].values.tolist() == ["embed", *(f"{kind}.{n}" for n in range(4) for kind in ("attn", "mlp"))]

    loss = next_token_loss(port, IDS)
    first = [rms(output)[:, 0].mean() for output in port.outputs]
    np.testing.assert_allclose(record["output_rms"].sel(stat="first"), first, rtol=1e-5)
    loss.backward()
    norms = [torch.cat([weight.grad.flatten() for weight in step.fn.parameters()]).norm() for step in port.steps]
    np.testing.assert_allclose(record["param_grad_norm"][1:], norms, rtol=1e-4)
    np.testing.assert_allclose(record["query"][-1], (port.last.res_proj.weight[0] * port.last.res_gain).detach())

    plain = al.capture(make_port(block_size, norm=norm), IDS)
    assert_same_record(record, plain)
    assert record["input_rms"][1:].isnull().all() == (norm != "module")


def test_the_embeddings_gradient_is_that_of_the_embedding_and_not_of_the_first_reader():
    port = make_port()
    record = al.capture(port, IDS)
    loss = next_token_loss(port, IDS)
    grads = torch.autograd.grad(loss, port.outputs)
    np.testing.assert_allclose(
        record["output_grad_rms"].sel(stat="mean"), [10 * rms(grad).mean() for grad in grads], rtol=1e-4
    )


@pytest.mark.parametrize("norm", ["fused", "functional"])
def test_a_standard_model_behind_hidden_norms_mixes_with_ones(norm):
    record = al.capture(make_port(fault="standard", norm=norm), IDS)
    np.testing.assert_allclose(record["mixing"], np.where(np.tri(9), 1, np.nan), atol=1e-4)
    assert "alpha" not in record


@pytest.mark.parametrize("fault", ["folded", "normalised", "normalised_with_gain", "static"])
def test_alpha_survives_a_departure_that_keeps_the_softmax(fault):
    port = make_port(3, fault)
    torch.nn.init.normal_(port.steps[5].logits)
    assert_true_alpha(al.capture(port, IDS, per_token=True), port)


@pytest.mark.parametrize("norm", ["module", "fused"])
@pytest.mark.parametrize("fault", ["sigmoid", "cumulative", "twice_in_block", "highway"])
def test_there_is_no_alpha_without_a_softmax_over_blocks(fault, norm):
    record = al.capture(make_port(2, fault, norm=norm), IDS)
    assert record["unexplained"].max() < 1e-5
    assert "alpha" not in record


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["module", "fused", "functional"])
@pytest.mark.parametrize("embed", ["scaled", "normed", "positions"])
@pytest.mark.parametrize("fault", [None, "standard"])
def test_an_embedding_that_no_module_sees_is_measured_as_it_enters(tmp_path, fault, embed, norm):
    port = make_port(3, fault, norm=norm, embed=embed)
    record = al.capture(port, IDS, per_token=True)
    with al.Recorder(port, tmp_path / "run.zarr") as rec, rec.step(0):
        loss = next_token_loss(port, IDS)
        loss.backward(retain_graph=True)
    (grad,) = torch.autograd.grad(loss, port.outputs[0])
    embedding = record.sel(source="embed", stat="mean")
    assert float(embedding["output_rms"]) == pytest.approx(float(rms(port.outputs[0]).mean()), rel=1e-5)
    assert float(embedding["output_grad_rms"]) == pytest.approx(float(10 * rms(grad).mean()), rel=1e-4)
    assert_same_record(last_record(tmp_path / "run.zarr"), record)
    assert_same_record(
        al.capture(port, IDS, wiring=al.Wiring(**vars(al.find_wiring(port, IDS)) | {"softmax": None})), record
    )
    if fault:
        np.testing.assert_allclose(record["mixing"], np.where(np.tri(9), 1, np.nan), atol=1e-3)
    else:
        assert_true_alpha(record, port, atol=1e-4)


@pytest.mark.parametrize("norm", ["fused", "functional"])
def test_a_stream_so_small_that_eps_counts_is_still_seen_to_be_normed(norm):
    port = make_port(1, norm=norm, eps=1e-5)
    for name, parameter in port.named_parameters():
        if "wte" in name or ".fn." in name:
            torch.nn.init.normal_(parameter, std=0.002)
    record = al.capture(port, IDS, per_token=True)
    assert record["input_rms"].isnull().all()
    assert_true_alpha(record, port, atol=1e-4)


def test_sharp_trained_queries_do_not_hide_sources():
    port = make_port(1)
    with torch.no_grad():
        for step in (*port.steps, port.last):
            step.res_proj.weight *= 30
    assert_true_alpha(al.capture(port, IDS, per_token=True), port)


def test_a_single_token_is_enough():
    record = al.capture(make_port(fault="standard"), [3], grads=False)
    np.testing.assert_allclose(record["mixing"], np.where(np.tri(9), 1, np.nan), atol=1e-4)


def test_a_sublayer_that_runs_without_gradients_is_found():
    port = make_port()
    port.steps[3].fn.forward = torch.no_grad()(port.steps[3].fn.forward)
    record = al.capture(port, IDS, per_token=True)
    assert_true_alpha(record, port)
    assert record["param_grad_norm"].isnull().values.tolist() == [name == "mlp.1" for name in record["source"]]


@pytest.mark.slow
def test_zero_output_projections_are_unknown_at_first_and_have_alpha_from_then_on(tmp_path):
    port = make_port(2, norm="module", random=False)
    for step in port.steps:
        for parameter in step.fn.proj.parameters():
            torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.Adam(port.parameters(), lr=1e-2)
    truth = []
    with al.Recorder(port, tmp_path / "run.zarr", every=1) as rec:
        for step in range(3):
            with rec.step(step):
                next_token_loss(port, IDS).backward()
            truth.append(port.alphas[-1].mean((0, 1)))
            optimizer.step()
            optimizer.zero_grad()
    final = al.open_run(tmp_path / "run.zarr")["depth"].sel(reader="final")
    assert final["alpha"][0, 1:].isnull().all()
    assert (final["status"][0, 1:] == Status.UNKNOWN).all()
    np.testing.assert_allclose(final["alpha"][1:], truth[1:], atol=1e-4)


def test_discovery_leaves_no_cache_from_its_stand_ins():
    port = make_port()
    al.find_wiring(port, IDS)
    assert not hasattr(port, "alphas")


@pytest.mark.parametrize("block_size", [None, 3])
@pytest.mark.parametrize("embed", [[], ["wte"]])
def test_patterns_give_the_discovered_record(block_size, embed):
    port = make_port(3)
    wiring = al.Wiring(reads=["steps.*.norm", "last.norm"], writes=[*embed, "steps.*.fn"], block_size=block_size)
    assert_same_record(al.capture(port, IDS, wiring=wiring), al.capture(port, IDS), rtol=0, atol=0)


def test_a_wrong_block_size_gives_no_alpha():
    wiring = al.Wiring(reads=["steps.*.norm", "last.norm"], writes=["steps.*.fn"], block_size=2)
    with pytest.warns(al.LensWarning, match="counts sublayers"):
        assert "alpha" not in al.capture(make_port(4), IDS, wiring=wiring)


@pytest.mark.slow
def test_a_missing_source_is_reported_and_never_a_number():
    wiring = al.Wiring(
        reads=["transformer.h.*.ln_*", "transformer.ln_f"], writes=["transformer.h.*.attn", "transformer.h.0.mlp"]
    )
    with pytest.warns(al.LensWarning, match="do not explain readers final.*source is missing"):
        record = al.capture(gpt2(), tokens(), wiring=wiring)
    assert record["mixing"][-1].isnull().all() and record["input_rms"].notnull().all()


def test_a_source_hooked_after_its_residual_add_is_reported():
    wiring = al.Wiring(reads=["transformer.h.*.ln_1", "transformer.ln_f"], writes=["transformer.h.*"])
    with pytest.warns(al.LensWarning, match="after the residual add"):
        assert "alpha" not in al.capture(gpt2(), tokens(), wiring=wiring)


@pytest.mark.parametrize(
    ("reads", "writes", "message"),
    [
        (
            "step.*.norm",
            "steps.*.fn",
            r"No module matches reads pattern 'step\.\*\.norm'\. Closest: 'steps\.\*\.norm' \(8 ",
        ),
        ("steps.*.norm", "steps.*.res_proj", "never called"),
        ("steps.*.norm", "steps.*.fn.up", "one shape"),
    ],
)
def test_a_wrong_pattern_is_named_and_leaves_no_hook(reads, writes, message):
    port = make_port()
    with pytest.raises(al.WiringError, match=message):
        al.capture(port, IDS, wiring=al.Wiring(reads=[reads], writes=[writes]))
    assert not hooks_on(port)


def test_a_model_without_a_stream_gets_told_how_to_wire_it():
    model = torch.nn.Sequential(torch.nn.Embedding(VOCAB, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, VOCAB))
    with pytest.raises(al.WiringError, match=r"Modules that ran: 0, 1, 2.*al\.Wiring\("):
        al.capture(model, IDS)
