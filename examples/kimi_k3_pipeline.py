"""Record a small Kimi K3, as NeMo Automodel builds and splits it, under an interleaved pipeline on the CPU.

pip install --no-deps nemo-automodel
TORCHDYNAMO_DISABLE=1 torchrun --nproc-per-node 2 examples/kimi_k3_pipeline.py runs/kimi.zarr
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from nemo_automodel.components.distributed.pipelining.functional import split_model_into_stages
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.kimi_k3.config import KimiK3TextConfig
from nemo_automodel.components.models.kimi_k3.model import KimiK3ForCausalLM
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import ScheduleInterleaved1F1B
from torch.nn import functional as F

import attnres_lens as al

N_LAYERS, VOCABULARY, BATCH_SIZE, SEQ_LEN = 8, 256, 4, 12


def kimi_k3(width: int) -> KimiK3ForCausalLM:
    """Return a Kimi K3 with four blocks of two layers, and random weights that are the same on every rank."""
    config = KimiK3TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=N_LAYERS,
        attn_res_block_size=2,
        linear_attn_config={"kda_layers": [], "full_attn_layers": list(range(1, N_LAYERS + 1))},
        num_attention_heads=2,
        q_lora_rank=16,
        kv_lora_rank=16,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=8,
        num_experts=4,
        num_experts_per_token=2,
        moe_intermediate_size=16,
        routed_expert_hidden_size=16,
        torch_dtype="float32",
    )
    backend = BackendConfig(experts="torch", dispatcher="torch", enable_hf_state_dict_adapter=False)
    model = KimiK3ForCausalLM(config, backend=backend).float()
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1), std=0.15)
    return model


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return token ids that count upwards, and the token after each."""
    starts = torch.randint(3, VOCABULARY - SEQ_LEN, (BATCH_SIZE, 1), generator=torch.Generator().manual_seed(step))
    ids = starts + torch.arange(SEQ_LEN)
    return ids, ids + 1


def next_token_loss(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return one micro-batch's mean loss."""
    return F.cross_entropy(output.flatten(0, 1), targets.flatten())


def train(path: Path, steps: int = 20) -> None:
    """Train this rank's two stages, and record every fifth step."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("pp",))
    # No rank has the whole model, so the wiring comes from a narrow one with the same layers.
    wiring = al.find_wiring(kimi_k3(width=48), batch_of(0)[0])

    stages, modules = split_model_into_stages(
        kimi_k3(width=64),
        mesh,
        pp_axis_name="pp",
        pp_schedule="interleaved1f1b",
        device=torch.device("cpu"),
        patch_inner_model=False,
        patch_causal_lm_model=False,
    )
    for module in modules:  # a stage may return only tensors
        module.register_forward_hook(lambda _module, _args, output: getattr(output, "logits", output))
    schedule = ScheduleInterleaved1F1B(stages, n_microbatches=2, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW([weight for module in modules for weight in module.parameters()], lr=3e-3)

    with al.Recorder(modules, path, every=5, mesh=mesh, wiring=wiring) as rec:
        for step in range(steps):
            ids, targets = batch_of(step)
            with rec.step(step):
                schedule.step(*([ids] if stages[0].is_first else []), target=targets, return_outputs=False)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]))
    if dist.get_rank() == 0:
        print(al.open_run(sys.argv[1])["depth"]["alpha"].isel(step=-1).to_pandas().round(2))
    dist.destroy_process_group()
