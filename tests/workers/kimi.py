"""The example of NeMo Automodel's Kimi K3 under a pipeline, beside the whole model's own softmax."""

import runpy
import sys
from unittest.mock import patch

import torch

from workers.forking import TESTS, run_cases

EXAMPLE = runpy.run_path(str(TESTS.parent / "examples" / "kimi_k3_pipeline.py"))


def own_softmaxes():
    """Each mixer's mean weights over all tokens, in the order of the calls."""
    kernels = sys.modules[sys.modules[EXAMPLE["KimiK3ForCausalLM"].__module__]._apply_attn_res.__module__]
    found, mix, softmax = [], kernels._attn_res_core, torch.Tensor.softmax

    def kept_softmax(logits, dim):
        found.append(softmax(logits, dim))
        return found[-1]

    def watched_mix(*args):
        with patch.object(torch.Tensor, "softmax", kept_softmax):
            return mix(*args)

    with patch.object(kernels, "_attn_res_core", watched_mix):
        EXAMPLE["kimi_k3"](width=64)(EXAMPLE["batch_of"](0)[0])
    return [weights.mean(dim=0).tolist() for weights in found]


def record_first_step(path):
    EXAMPLE["train"](path, steps=1)
    return own_softmaxes()


CASES = {"kimi": (2, record_first_step)}

if __name__ == "__main__":
    run_cases(CASES)
