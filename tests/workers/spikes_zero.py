"""`spikes=True` under DeepSpeed. It needs DS_ACCELERATOR=cpu."""

from functools import partial

import torch

from workers.forking import run_cases
from workers.splittable import whole_wiring
from workers.zero import SETTINGS, train

NAMES = ("zero 2", "zero 3", "zero 2 in float16")


def is_unchanged_by_watching(name, path):
    watched = train(*SETTINGS[name], path, wiring=whole_wiring(), spikes=True)
    return torch.equal(watched, train(*SETTINGS[name]))


if __name__ == "__main__":
    whole_wiring()
    run_cases({name: (2, partial(is_unchanged_by_watching, name)) for name in NAMES})
