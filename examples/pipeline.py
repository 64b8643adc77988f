"""Train Block AttnRes in a pipeline, on the bytes of Python's standard library.

torchrun --nproc-per-node 2 examples/pipeline.py [--no-cache] [--out FOLDER]
"""

from pathlib import Path

import torch
import torch.distributed as dist
import tyro

from attnres_lens.loading import choose_device
from attnres_lens.models import ModelConfig, Transformer, save_checkpoint
from attnres_lens.pipeline import Pipeline
from attnres_lens.training.data import Corpus
from attnres_lens.training.loop import process_group

CONFIG = ModelConfig(residual="block", block_size=2, n_layers=8, d_model=64)
BATCH_SIZE, SEQ_LEN = 16, 64


def main(steps: int = 50, cache: bool = True, device: str = "auto", out: Path | None = None) -> None:
    """Train the model, and print its loss.

    Args:
        steps: Optimizer steps.
        cache: Keep blocks on their rank between stages, instead of sending them again.
        device: auto, cpu or cuda.
        out: A new folder for the trained model's checkpoint.
    """
    with process_group(choose_device(device)) as own_device:
        torch.manual_seed(0)  # the same weights on every rank
        pipeline = Pipeline(Transformer(CONFIG), stages_per_rank=2, microbatches=4, cache=cache, device=own_device)
        optimizer = torch.optim.AdamW(pipeline.parameters(), lr=3e-3)
        tokens, _ = Corpus.standard_library().split(SEQ_LEN)
        is_first_rank = dist.get_rank() == 0
        if is_first_rank:
            print(f"Blocks sent at each hand-over: {pipeline.hand_overs}")

        for step in range(steps):
            batch = torch.from_numpy(tokens.random_windows(BATCH_SIZE, SEQ_LEN + 1, seed=0, step=step))
            loss = pipeline.step(batch[:, :-1], batch[:, 1:])
            pipeline.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            if is_first_rank and (step % 10 == 0 or step == steps - 1):
                print(f"step {step}: loss {loss:.4f}")

        if out is not None:
            model = Transformer(CONFIG)
            pipeline.gather(model)
            if is_first_rank:
                save_checkpoint(model, out)


if __name__ == "__main__":
    tyro.cli(main)
