"""Tiny transformers configurations, and jobs that train them."""

import json
import textwrap
from pathlib import Path

from attnres_lens.models import ModelConfig
from attnres_lens.training.architecture import Architecture
from attnres_lens.training.config import ArchitectureConfig, TrainConfig
from attnres_lens.training.data import Corpus
from attnres_lens.training.job import TrainingJob

TEXT = Path(textwrap.__file__)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
LATENT = {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "q_lora_rank": None}

LLAMA = {"model_type": "llama", **SIZES, **HEADS}
GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
MIXTRAL = {"model_type": "mixtral", **SIZES, **HEADS, "num_local_experts": 8, "num_experts_per_tok": 2}
DEEPSEEK = {"model_type": "deepseek_v3", **SIZES, **HEADS, **LATENT} | {
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
KIMI = {"model_type": "kimi_linear", **SIZES, **HEADS, **LATENT} | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_heads": 2,
    "linear_head_dim": 8,
    "moe_intermediate_size": 16,
    "num_experts": 8,
    "num_experts_per_token": 2,
}


def job_of(values, residual="standard", bias_rate=0.01, out=Path("run.zarr"), **training):
    corpus = Corpus.read(TEXT)
    config = ArchitectureConfig(architecture=json.dumps(values), bias_rate=bias_rate)
    architecture = Architecture.read(config, ModelConfig(residual=residual, block_size=2), corpus)
    return TrainingJob(out, corpus, architecture, TrainConfig(**training))


def command(values, *options):
    sizes = ["--steps=4", "--every=4", "--checkpoint-every=2", "--seq-len=16", "--batch-size=4", "--block-size=2"]
    source = values if isinstance(values, str) else json.dumps(values)
    return ["train", str(TEXT), f"--architecture={source}", *sizes, "--held-out-sequences=1", "--device=cpu", *options]
