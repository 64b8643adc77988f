"""Tiny random models of other people's families, with their true sublayer outputs as read from their source."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

N_LAYERS = 3
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": N_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 96,
    "head_dim": 16,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


@dataclass(frozen=True)
class Family:
    build: Callable
    outputs: str
    """A regular expression for the modules whose outputs are the sublayers' own."""
    kinds: tuple = ("attn", "mlp")
    coefficient: float | None = 1.0
    """Of every sublayer in the final reader, where it is fixed."""
    inputs: Callable = lambda: torch.randint(2, 128, (2, 5))
    options: dict = field(default_factory=dict)

    def make(self, random_gains=False):
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # their own deprecations
            model = self.build().eval()
        if random_gains:
            with torch.no_grad():
                for name, parameter in model.named_parameters():
                    if parameter.ndim == 1 and re.search("norm|ln|gamma", name, re.IGNORECASE):
                        parameter += 0.3 * torch.randn_like(parameter)
        return model, self.inputs()

    def true_outputs(self, model, inputs):
        """Each sublayer's output as [token, d], by plain hooks."""
        seen = []

        def keep(_module, _args, output):
            output = output[0] if isinstance(output, tuple) else output
            seen.append(output.detach().flatten(0, -2).clone())

        modules = [
            module
            for name, module in model.named_modules()
            if re.search(rf"^([a-z]\w*\.)+\d+\.({self.outputs})$", name)
        ]
        handles = [module.register_forward_hook(keep) for module in modules]
        model(inputs)
        for handle in handles:
            handle.remove()
        return seen


def tiny(model_type, head=transformers.AutoModelForCausalLM, **overrides):
    """The family's default configuration, shrunk in whichever of the common sizes it has."""

    def build():
        default = transformers.AutoConfig.for_model(model_type)
        derived = {name for name in SIZES if isinstance(getattr(type(default), name, None), property)}
        sizes = {name: value for name, value in SIZES.items() if name not in derived and hasattr(default, name)}
        return head.from_config(transformers.AutoConfig.for_model(model_type, **sizes | overrides))

    return build


def inkling2():
    config = transformers.Inkling2TextConfig(
        vocab_size=256,
        unpadded_vocab_size=256,
        hidden_size=128,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        swa_num_attention_heads=4,
        swa_num_key_value_heads=2,
        swa_head_dim=32,
        moe_intermediate_size=64,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_layers_per_attn_res_block=2,
        eos_token_id=1,
    )
    return transformers.Inkling2ForCausalLM(config)


def attn_res(mode):
    def build():
        from attn_res.main import AttnResMode, AttnResTransformer, TransformerConfig

        sizes = {"vocab_size": 128, "d_model": 64, "n_layers": 8, "n_heads": 4, "n_kv_heads": 2, "max_seq_len": 64}
        return AttnResTransformer(TransformerConfig(**sizes, n_blocks=2, attn_res_mode=AttnResMode(mode)))

    return build


def x_transformers(**options):
    def build():
        from x_transformers import Decoder, TransformerWrapper

        layers = Decoder(dim=128, depth=N_LAYERS, heads=4, attn_dim_head=16, **options)
        return TransformerWrapper(num_tokens=128, max_seq_len=64, attn_layers=layers)

    return build


PLAIN = "self_attn|mlp"
SANDWICH = "post_attention_layernorm|post_feedforward_layernorm"
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
    "head_dim": 8,
}
DEEPSEEK_V4 = {
    "hidden_size": 128,
    "head_dim": 64,
    "num_key_value_heads": 1,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
}
DEEPSEEK_V4 |= {"index_n_heads": 2, "index_head_dim": 32, "index_topk": 8, "num_hidden_layers": 4}


def image(model_type, outputs):
    return Family(
        tiny(model_type, transformers.AutoModelForImageClassification, image_size=16, patch_size=8, num_labels=3),
        outputs,
        inputs=lambda: torch.randn(2, 3, 16, 16),
        options={"loss": lambda output, _: output.logits.square().mean()},
    )


LLAMA_LIKE = "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma olmo olmoe phi3 stablelm starcoder2 cohere"
LLAMA_LIKE += " cohere2 glm helium smollm3 nemotron persimmon arcee ernie4_5 seed_oss gpt_oss"

FAMILIES = {
    **{name: Family(tiny(name), PLAIN) for name in LLAMA_LIKE.split()},
    **{name: Family(tiny(name), SANDWICH) for name in ("gemma2", "gemma3_text", "olmo2", "olmo3", "exaone4")},
    "gpt2": Family(tiny("gpt2"), "attn|mlp"),
    "gpt_bigcode": Family(tiny("gpt_bigcode", num_key_value_heads=1), "attn|mlp"),
    "gpt_neo": Family(tiny("gpt_neo", attention_types=[[["global"], N_LAYERS]]), "attn|mlp"),
    "gpt_neox": Family(tiny("gpt_neox"), "attention|mlp"),
    "gptj": Family(tiny("gptj", rotary_dim=8), "attn|mlp"),
    "codegen": Family(tiny("codegen", rotary_dim=8), "attn|mlp"),
    "phi": Family(tiny("phi"), PLAIN),
    "falcon": Family(tiny("falcon"), "self_attention|mlp"),
    "bloom": Family(tiny("bloom"), r"self_attention\.dense|mlp\.dense_4h_to_h"),
    "mpt": Family(tiny("mpt"), r"attn|ffn\.down_proj"),
    "opt": Family(tiny("opt", ffn_dim=96, word_embed_proj_dim=64), "self_attn|fc2"),
    "xglm": Family(tiny("xglm", ffn_dim=96), "self_attn|fc2"),
    "granite": Family(tiny("granite", residual_multiplier=0.22, embedding_multiplier=12.0), PLAIN, coefficient=0.22),
    "deepseek_v3": Family(tiny("deepseek_v3", **LATENT, n_group=1, topk_group=1, first_k_dense_replace=1), PLAIN),
    "olmo_hybrid": Family(tiny("olmo_hybrid"), "linear_attn|(?<=[01]\\.)mlp|(?<=2\\.)post_\\w+_layernorm"),
    "nanochat": Family(tiny("nanochat"), PLAIN),
    "jamba": Family(tiny("jamba", attn_layer_offset=1), "mamba|self_attn|feed_forward", kinds=("mamba", "attn", "mlp")),
    "mamba": Family(tiny("mamba", intermediate_size=128), "mixer", kinds=("mixer",)),
    "mamba2": Family(tiny("mamba2", num_heads=8, n_groups=1, state_size=8, chunk_size=8), "mixer", kinds=("mixer",)),
    "vit": image("vit", "attention|mlp"),
    "dinov2": image("dinov2", "layer_scale1|layer_scale2"),
    "inkling2": Family(inkling2, "post_attention_convolution|post_mlp_convolution", coefficient=None),
    "deepseek_v4": Family(tiny("deepseek_v4", **DEEPSEEK_V4), PLAIN, coefficient=None),
    **{f"attn-res ({mode})": Family(attn_res(mode), "fn") for mode in ("none", "full", "block")},
    "x-transformers": Family(x_transformers(), "1"),
    "x-transformers (aggregated)": Family(x_transformers(attn_aggregated_residuals=True), "1", coefficient=None),
}
