"""Every parallel layout, on two and four gloo processes, against one process that has the whole model and batch."""

from importlib.util import find_spec

import numpy as np
import pytest
from conftest import unavailable
from oracles import assert_same_record
from workers.forking import launch, outcomes
from workers.layouts import LAYOUTS, many_tokens, our_model, our_steps
from workers.one_process import COMPARED, assert_same_run, record_alone

import attnres_lens as al

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return record_alone(tmp_path_factory.mktemp("alone") / "run.zarr")


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return launch("layouts", tmp_path_factory.mktemp("layouts"))


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    if find_spec("deepspeed") is None:
        unavailable("needs deepspeed")
    return launch("zero", tmp_path_factory.mktemp("zero"), DS_ACCELERATOR="cpu")


def run_of(folder, name):
    """The run of a case in which every rank ended with the weights of an unwatched twin, and nothing was amiss."""
    assert all(outcome["result"] and not outcome["warnings"] for outcome in outcomes(folder, name))
    return al.open_run(folder / f"{name}.zarr")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_record_of_one_process_and_trains_as_without_it(layouts, alone, name):
    run = run_of(layouts, name)
    assert_same_run(run, alone)
    if name != "experts with the same tokens":  # nothing says that its plain tensors are shards
        assert run.attrs["model"]["n_parameters"] == alone.attrs["model"]["n_parameters"]


def test_our_own_pipeline_gives_the_record_of_the_whole_model(layouts, tmp_path):
    model = our_model()
    with al.Recorder(model, tmp_path / "run.zarr", tokens=20) as rec, rec.step(0):
        for ids, targets in our_steps():
            (model(ids).log_softmax(-1).gather(-1, targets[..., None]).mean().neg()).backward()
    expected = al.open_run(tmp_path / "run.zarr")["depth"].to_dataset()
    assert_same_record(run_of(layouts, "our pipeline")["depth"].to_dataset(), expected)


def test_beyond_65536_tokens_only_the_medians_are_of_a_sample(layouts):
    model, ids = many_tokens()
    exact = al.capture(model, ids, grads=False)
    run = run_of(layouts, "many tokens")
    record = run["depth"].isel(step=0)
    assert run.attrs["median_tokens"] == 8_192 and record["n_solved"] == 256
    assert 65_536 < record["n_tokens"] == ids.numel()
    np.testing.assert_allclose(record["alpha"], exact["alpha"], rtol=1e-4)
    stats = {"stat": ["mean", "max", "first"]}
    np.testing.assert_allclose(record["output_rms"].sel(stats), exact["output_rms"].sel(stats), rtol=1e-6)
    np.testing.assert_allclose(record["output_rms"], exact["output_rms"], rtol=1e-2)


@pytest.mark.parametrize("name", ["zero 1", "zero 2", "zero 3", "trainer"])
def test_deepspeed_gives_the_record_of_one_process(zero, alone, name):
    assert_same_run(run_of(zero, name), alone)


@pytest.mark.parametrize("name", ["zero 2 in float16", "zero 3 in float16", "zero 1 in bfloat16"])
def test_the_loss_scale_of_deepspeed_is_divided_out(zero, alone, name):
    names = [name for name in COMPARED if "grad" in name] + ["overflow"]
    first, expected = (run["depth"].to_dataset().isel(step=0) for run in (run_of(zero, name), alone))
    assert_same_record(first, expected, names, rtol=0.1 if "bfloat16" in name else 0.01, atol=1e-3)


def test_an_overflow_under_deepspeed_is_marked(zero):
    assert run_of(zero, "overflow")["depth"]["overflow"].all()


def test_what_cannot_be_right_under_deepspeed_is_refused(zero):
    for name, message in {"probe": "probe= cannot be used", "float16 without zero": "float16 without ZeRO"}.items():
        assert all(message in outcome["result"] for outcome in outcomes(zero, name))


def test_kimi_k3_under_an_interleaved_pipeline_has_the_alpha_of_its_own_softmax(tmp_path):
    if find_spec("nemo_automodel") is None:
        unavailable("needs nemo-automodel")
    launch("kimi", tmp_path, TORCHDYNAMO_DISABLE="1")
    own = outcomes(tmp_path, "kimi")[0]["result"]
    alpha = run_of(tmp_path, "kimi")["depth"]["alpha"].isel(step=0).values
    # The first reader has only the embedding, so the model takes no softmax there.
    for recorded, expected in zip(alpha[1:], own, strict=True):
        np.testing.assert_allclose(recorded[np.isfinite(recorded)], expected, atol=1e-4)
