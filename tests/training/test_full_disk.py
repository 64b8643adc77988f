"""A disk that fills while a checkpoint is saved. A limit on the size of files stands in for it."""

from contextlib import contextmanager
from functools import partial

import pytest
from oracles import assert_same_weights, gpt2, ours

import attnres_lens as al
from attnres_lens.models import ModelConfig, save_checkpoint
from attnres_lens.training.config import RetrofitConfig
from attnres_lens.training.hugging_face import save_folder
from attnres_lens.training.tuning import Tuning

resource = pytest.importorskip("resource")
MOMENTS = {"optimizer.safetensors": bytes(4_000_000)}


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [20_000, 3_000_000], ids=["in the weights", "in the optimizer's state"])
@pytest.mark.parametrize("kind", ["ours", pytest.param("tuned", marks=pytest.mark.slow)])
def test_a_full_disk_is_named_and_earlier_checkpoints_stay_whole(tmp_path, capsys, kind, room):
    if kind == "ours":
        model = ours()

        def save(path, extras):
            save_checkpoint(model, path, extras)
    else:
        gpt2().save_pretrained(tmp_path / "base")
        tuning = Tuning.load(RetrofitConfig(retrofit=str(tmp_path / "base")), ModelConfig())
        model, save = tuning.model, partial(save_folder, tuning.model)
    folder = tmp_path / "checkpoints"
    save(folder / "checkpoint-1", MOMENTS)
    with pytest.raises(al.StoreError, match=r"Cannot save .*checkpoint-2: .*too large"), files_of_at_most(room):
        save(folder / "checkpoint-2", MOMENTS)
    assert [path.name for path in folder.iterdir()] == ["checkpoint-1"]
    assert_same_weights(al.load_model(folder / "checkpoint-1"), model)
