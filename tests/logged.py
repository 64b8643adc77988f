"""Reading back what W&B and TensorBoard have written to disk."""

import io
import json
import struct
from collections import defaultdict

import pytest
from PIL import Image


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    """W&B, writing under `tmp_path` and sending nothing anywhere."""
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
    # Nor may it probe the machine that it runs on.
    settings |= dict.fromkeys(("X_DISABLE_STATS", "X_DISABLE_META", "X_DISABLE_MACHINE_INFO", "DISABLE_GIT"), "true")
    settings |= dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    yield wandb
    wandb.teardown()
    wandb.sdk.lib.module.unset_globals()  # a disabled run stays active after its `with` block


def _wandb_entries(folder):
    """The file is a LevelDB log: blocks of 32 KiB, with entries in pieces that each have a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        left_in_block = -position % 32768
        if 0 < left_in_block < 7:
            position += left_in_block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole entry, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def wandb_rows(folder):
    """Return the rows that W&B kept, after it has dropped what came too late."""
    histories = [entry.history for entry in _wandb_entries(folder) if entry.HasField("history")]
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in history.item}
        for history in histories
    ]


def wandb_axes(folder):
    """Return each metric's x-axis."""
    return {entry.metric.name: entry.metric.step_metric for entry in _wandb_entries(folder) if entry.HasField("metric")}


def board_values(folder):
    """Return the numbers and the pictures of the one event file under `folder`, by name and step."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    (path,) = folder.rglob("events.out.*")
    values = defaultdict(dict)
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            picture = value.image.encoded_image_string
            values[value.tag][event.step] = Image.open(io.BytesIO(picture)) if picture else value.simple_value
    return dict(values)
