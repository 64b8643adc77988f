"""Every causal-LM family in transformers, shrunk until it can be built in a moment."""

import dataclasses
import re
import textwrap
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attnres_lens as al

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 15_000_000
WIDTH, VOCAB = 64, 128

#: Each size, with the names that it has in one configuration or another.
SIZES_BY_VALUE = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    WIDTH: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_encoder_layers num_blocks depth "
    "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads swa_num_attention_heads "
    "swa_num_key_value_heads",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff d_inner dim_ff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size expert_intermediate_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels kv_lora_rank q_lora_rank v_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input index_head_dim global_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size index_topk",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id decoder_start_token_id n_groups",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in SIZES_BY_VALUE.items() for name in names.split()}

#: What a family needs beyond the common sizes.
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
OVERRIDES = {
    "blt": {
        "encoder_hash_byte_group_vocab": 50,
        "encoder_config": {"hidden_size_global": WIDTH},
        "decoder_config": {"hidden_size_global": WIDTH},
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0, "laurel_rank": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [4, 4], "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "attention_hidden_size": 2 * WIDTH},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 2 * WIDTH},
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(default):
    """Return the arguments that shrink a configuration, and those inside it."""
    fields = {field.name for field in dataclasses.fields(default)}
    settings = {name: size for name, size in SIZES.items() if name in fields}
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    for name in default.sub_configs:
        inner = getattr(default, name, None)
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[name] = small_settings(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
    return settings


def build_small(model_type):
    """Return the family's model with random weights, and with gains and biases that are not at their initial values."""
    settings = small_settings(transformers.AutoConfig.for_model(model_type))
    for name, value in OVERRIDES.get(model_type, {}).items():
        settings[name] = settings[name] | value if isinstance(settings.get(name), dict) else value
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.shape == (WIDTH,):
                parameter += 0.1 * torch.randn(WIDTH)
    return model


@dataclasses.dataclass
class Outcome:
    """What came of one family. `verdict` is explained, unexplained, refused, crashed or not built."""

    verdict: str
    reason: str = ""
    n_readers: int = 0
    n_sources: int = 0
    unexplained: float = 0.0
    kinds: str = ""
    carried: bool = False


def try_family(model_type):
    """Build the family's model, and capture it with no wiring."""
    ids = torch.randint(2, VOCAB, (2, 8), generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = build_small(model_type)
            with torch.no_grad():
                model(ids, use_cache=False)
        except Exception as error:  # whatever the family's own code raises
            return Outcome("not built", _in_short(error))
        try:
            record = al.capture(model, ids, loss=lambda output, _: output.logits.logsumexp(-1).mean())
        except (al.WiringError, al.InputError) as error:
            return Outcome("refused", re.split(" Found so far| Modules that ran| Name the modules", str(error))[0])
        except Exception as error:
            return Outcome("crashed", _in_short(error))
    complaints = [str(warning.message) for warning in caught if warning.category is al.LensWarning]
    return Outcome(
        "unexplained" if complaints else "explained",
        " ".join(complaint.split(" Likely causes")[0] for complaint in complaints),
        record.sizes["reader"],
        record.sizes["source"],
        float(record["unexplained"].max(skipna=False)),
        ", ".join(dict.fromkeys(record["source_kind"].values[1:])),
        any(reader["carries"] for reader in record.attrs["wiring"]["reads"]),
    )


def _in_short(error):
    return textwrap.shorten(f"{type(error).__name__}: {error}", 170, placeholder=" …")
