"""What a corpus costs in time and in memory: `python benchmarks/corpus.py [--size tiny] [--device cuda]`."""

import multiprocessing
import resource
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch
import tyro
from measuring import hardware, interleaved, ratio
from torch import Tensor, nn
from torch.nn import functional as F

import attnres_lens as al
from attnres_lens.loading import choose_device
from attnres_lens.models import ModelConfig, Transformer

BATCH_SIZE = 8
#: Memory is compared between corpora of these many documents.
FEW, MANY = 200, 2000


@dataclass(frozen=True)
class Case:
    """A model, and the length of its documents. A model without a `config` is GPT-2."""

    title: str
    config: ModelConfig | None
    length: int

    def model(self, device: torch.device) -> nn.Module:
        if self.config is None:
            return al.load_model("openai-community/gpt2", device=device)
        return Transformer(self.config).to(device).eval()

    def documents(self, count: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return (torch.randint(256, (self.length,), generator=generator) for _ in range(count))


TINY = Case("Block AttnRes, d = 64, 8 sublayers", ModelConfig(residual="block", n_layers=4, d_model=64), 64)
SMALL = Case("Block AttnRes, d = 256, 16 sublayers", ModelConfig(residual="block", n_layers=8, d_model=256), 64)
GPT2 = Case("GPT-2", None, 128)
LARGE = Case(
    "Block AttnRes, d = 512, 32 sublayers", ModelConfig(residual="block", n_layers=16, d_model=512, n_heads=8), 128
)


def compare_time(case: Case, n_documents: int, rounds: int, device: torch.device) -> None:
    """Print what a whole `capture` takes beside the forward and backward passes of the same batches."""
    model, ids = case.model(device), torch.stack(list(case.documents(n_documents)))

    def plain() -> None:
        for batch in ids.to(device).split(BATCH_SIZE):
            output = model(batch)
            logits = getattr(output, "logits", output)
            F.cross_entropy(logits.flatten(0, 1), batch.roll(-1, dims=1).flatten()).backward()
        model.zero_grad()

    times = interleaved(
        {"plain": plain, "corpus": lambda: al.capture(model, ids, batch_size=BATCH_SIZE)}, rounds, device
    )
    print(
        f"{case.title}, {n_documents} documents of {case.length} tokens: the plain passes take "
        f"{statistics.median(times['plain']):.1f} s, and capture {ratio(times['corpus'], times['plain'])} of that"
    )


def peak_bytes(case: Case, n_documents: int, device: torch.device) -> int:
    """Capture a corpus, and return the most memory that this process has held, with that of a CUDA device."""
    al.capture(case.model(device), case.documents(n_documents), batch_size=BATCH_SIZE)
    on_device = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + on_device


def compare_memory(case: Case, device: torch.device) -> None:
    """Print the peak memory for few and for many documents, each from a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        few, many = (processes.submit(peak_bytes, case, count, device).result() for count in (FEW, MANY))
    print(
        f"{case.title}, documents of {case.length} tokens: peak memory is {few / 1e6:.0f} MB for {FEW} and "
        f"{many / 1e6:.0f} MB for {MANY:,}, which is {many / few:.2f}×"
    )


def main(size: Literal["tiny", "full"] = "full", device: str = "auto", rounds: int = 3, documents: int = 32) -> None:
    """Measure memory, and then time on this many `documents`. The size "tiny" uses one small model for both."""
    where = choose_device(device)
    print(f"{hardware(where)}; batches of {BATCH_SIZE}; median and quartiles of {rounds} interleaved rounds")
    compare_memory(TINY if size == "tiny" else SMALL, where)  # first, as a new process inherits its parent's peak
    for case in (TINY,) if size == "tiny" else (GPT2, LARGE):
        compare_time(case, documents, rounds, where)


if __name__ == "__main__":
    tyro.cli(main)
