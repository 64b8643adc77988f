"""The loggers, judged by the files that W&B and TensorBoard write."""

import sys

import numpy as np
import pytest
import xarray as xr
from logged import board_values, offline_wandb, wandb_axes, wandb_rows  # noqa: F401
from oracles import gpt2, next_token_loss, ours, paper_formula, rms, tokens
from PIL import Image

import attnres_lens as al
from attnres_lens.errors import MissingPackageError
from attnres_lens.loggers import heatmap
from attnres_lens.plot import theme

pytestmark = pytest.mark.slow


@pytest.fixture
def wandb(offline_wandb):  # noqa: F811
    return offline_wandb


@pytest.fixture(scope="module")
def captured():
    return al.capture(ours(), tokens())


def with_gradients_times(record, factor):
    return record.assign(param_grad_norm=record["param_grad_norm"] * factor)


def color_of_cell(image, shape, row, column):
    x = heatmap.LEFT + heatmap.SIDE * (column + 0.5) / shape[1]
    y = heatmap.TOP + heatmap.SIDE * (row + 0.5) / shape[0]
    return "#" + bytes(image.getpixel((int(x), int(y)))[:3]).hex()


def test_tensorboard_gets_each_sublayers_value_and_the_heatmaps(tmp_path):
    model, logger = ours(), al.TensorBoardLogger(tmp_path / "board")
    with al.Recorder(model, tmp_path / "run.zarr", every=3, background=True, loggers=[logger]) as rec:
        for step in range(7):
            model.zero_grad()
            with rec.step(step):
                next_token_loss(model, tokens(seed=step)).backward()
    values = board_values(tmp_path / "board")
    for step in (0, 3, 6):
        readers, sources, *_ = paper_formula(model, tokens(seed=step))
        assert values["depth/output_rms/mlp.1"][step] == pytest.approx(np.median(rms(sources[4])), rel=1e-4)
        assert values["depth/final_input_rms"][step] == pytest.approx(np.median(rms(readers[-1][1])), rel=1e-4)
    assert list(values["depth/contribution"]) == list(values["depth/alpha"]) == [0, 3, 6]
    first_row = [color_of_cell(values["depth/alpha"][6], (7, 4), 0, column) for column in range(4)]
    assert first_row == [theme.SEQUENTIAL[-1][1], "#ffffff", "#ffffff", "#ffffff"]  # it sees only the embedding


def test_a_heatmap_has_the_colours_of_the_figures():
    shares, colors = zip(*theme.SEQUENTIAL, strict=True)
    matrix = xr.DataArray([3 * np.array(shares), [np.inf, np.nan] * 3 + [0]], dims=("reader", "source"))
    image = heatmap.draw_heatmap(matrix, "")
    assert tuple(color_of_cell(image, matrix.shape, 0, column) for column in range(7)) == colors
    assert [color_of_cell(image, matrix.shape, 1, column) for column in range(2)] == ["#ffffff"] * 2


def test_variables_can_be_chosen_and_mistakes_are_named(tmp_path):
    record = al.capture(gpt2(), tokens(), statistics={"one": lambda vectors: vectors[:, 0] * 0 + 1})
    logger = al.TensorBoardLogger(tmp_path, variables=["output_one", "alpha_entropy", "ouptut_rms"])
    with pytest.warns(al.LensWarning, match="no variable 'ouptut_rms'"):
        logger.log_record(5, record)
    per_sublayer = {name: values for name, values in board_values(tmp_path).items() if name.count("/") == 2}
    labels = ["embed", "attn.0", "mlp.0", "attn.1", "mlp.1"]
    assert per_sublayer == {f"depth/output_one/{label}": {5: 1} for label in labels}
    for variables, words in (("output_rms", "a list"), (["mixing"], "one value for each")):
        with pytest.raises(al.InputError, match=words):
            al.TensorBoardLogger(tmp_path, variables=variables)
    with pytest.raises(al.InputError, match="SummaryWriter or a folder"):
        al.TensorBoardLogger(None)


def test_without_pillow_the_numbers_are_still_logged(tmp_path, captured, monkeypatch):
    class WithoutPillow:
        def find_spec(self, name, *_):
            if name == heatmap.__name__:
                raise MissingPackageError("pip install pillow")

    monkeypatch.delitem(sys.modules, heatmap.__name__)
    monkeypatch.setattr(sys, "meta_path", [WithoutPillow(), *sys.meta_path])
    with pytest.warns(al.LensWarning, match="Heatmaps are not logged.*pillow"):
        al.TensorBoardLogger(tmp_path).log_record(0, captured)
    values = board_values(tmp_path)
    assert "depth/output_rms/embed" in values and "depth/alpha" not in values


@pytest.mark.parametrize("steps", ["given", "given in epochs", "counted by W&B"])
def test_wandb_keeps_late_records_and_all_of_the_loops_own_values(wandb, tmp_path, captured, steps):
    arrivals = {5: [0], 16: [1, 2, 3, 4], 17: [5], 19: [6, 7, 8]}
    own_step = {"given": lambda step: step, "given in epochs": lambda step: step // 10}.get(steps, lambda _: None)
    logger = al.WandbLogger()
    with wandb.init() as run:
        for step in range(20):
            run.log({f"before {step}": step}, step=own_step(step), commit=False)
            for late_step in arrivals.get(step, []):
                logger.log_record(late_step, with_gradients_times(captured, late_step + 1))
            run.log({f"after {step}": step}, step=own_step(step))
    rows = wandb_rows(tmp_path)
    for step in range(20):
        (row,) = [row for row in rows if f"before {step}" in row and f"after {step}" in row]
        assert row["_step"] == (step if own_step(step) is None else own_step(step))
    records = [row for row in rows if "depth/step" in row]
    assert [row["depth/step"] for row in records] == list(range(9))
    norm = float(captured["param_grad_norm"].sel(source="attn.1"))
    assert [row["depth/param_grad_norm/attn.1"] for row in records] == pytest.approx(norm * np.arange(1, 10))
    axes = wandb_axes(tmp_path)
    assert axes["depth/param_grad_norm/attn.1"] == axes["depth/alpha"] == axes["depth/unexplained"] == "depth/step"
    (picture,) = tmp_path.glob(f"wandb/offline-run-*/files/{records[-1]['depth/alpha.path']}")
    with Image.open(picture) as image:
        assert color_of_cell(image, (7, 4), 0, 0) == theme.SEQUENTIAL[-1][1]


def test_a_loop_that_logs_nothing_is_told_and_loses_nothing(wandb, tmp_path, captured):
    with wandb.init() as run:
        logger = al.WandbLogger(run, variables=[])
        with pytest.warns(al.LensWarning, match="own_rows=True"):
            for step in range(18):
                logger.log_record(step, captured)
    assert [row["depth/step"] for row in wandb_rows(tmp_path)] == list(range(18))


def test_wandb_may_be_disabled_but_must_be_started(wandb, captured):
    with pytest.raises(al.InputError, match=r"wandb\.init"):
        al.WandbLogger().log_record(0, captured)
    with wandb.init(mode="disabled"):
        al.WandbLogger().log_record(0, captured)
