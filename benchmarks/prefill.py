"""The memory that a long prompt takes on each rank, with and without sharding: `python benchmarks/prefill.py`.

It needs Linux with glibc, to read a process's peak memory.
"""

import ctypes
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import tyro
from measuring import hardware

from attnres_lens.models import ModelConfig, Transformer, shard_prefill
from attnres_lens.models.schemes.two_phase import TwoPhase

SUBLAYERS, BLOCK_SIZE, HEAD_WIDTH = 32, 4, 64
MEGABYTE = 10**6
#: This option of malloc says from which size on memory goes back to the system as soon as it is freed.
M_MMAP_THRESHOLD = -3


def state_bytes(model: Transformer, ids: torch.Tensor, chunk_size: int) -> int:
    """Read a prompt, and return the most bytes in the storages that the two phases carry between sublayers."""
    sizes = []
    write = TwoPhase.write

    def measuring(*arguments: Any) -> list[torch.Tensor]:
        state = write(*arguments)
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in state}
        sizes.append(sum(storages.values()))
        return state

    with patch.object(TwoPhase, "write", measuring):
        model.generate(ids, 1, chunk_size=chunk_size)
    return max(sizes)


def peak_bytes() -> int:
    """Return the most memory that this process has had resident."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def run_rank(rank: int, n_ranks: int, config: ModelConfig, length: int, chunk_size: int, folder: Path) -> None:
    """Read one prompt in a new process, and leave the bytes of its blocks and the growth of its peak in `folder`."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, ids = Transformer(config), torch.randint(config.vocab_size, (1, length))
    if n_ranks > 1:
        dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), world_size=n_ranks, rank=rank)
        shard_prefill(model)
    model.generate(ids[:, :8], 1)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew, without the weights that sharding freed
    before = peak_bytes()
    blocks = state_bytes(model, ids, chunk_size)
    torch.save((blocks, peak_bytes() - before), folder / f"rank{rank}.pt")
    if n_ranks > 1:
        dist.destroy_process_group()


def measure(n_ranks: int, config: ModelConfig, length: int, chunk_size: int) -> tuple[int, int]:
    """Return the bytes of the blocks and the growth of the peak, each of the rank that has most."""
    with tempfile.TemporaryDirectory() as name:
        arguments = (n_ranks, config, length, chunk_size, Path(name))
        torch.multiprocessing.start_processes(run_rank, arguments, n_ranks, start_method="fork")
        blocks, peaks = zip(*(torch.load(path) for path in Path(name).glob("rank*.pt")), strict=True)
    return max(blocks), max(peaks)


def main(length: int = 4096, chunk_size: int = 512, width: int = 256, ranks: int = 2) -> None:
    """Measure Block and Full AttnRes on one process and on several, with the prompt whole and in chunks."""
    print(f"{hardware(torch.device('cpu'))}; {SUBLAYERS} sublayers, d = {width}, {length} tokens; MB on one rank")
    shape = {"n_layers": SUBLAYERS // 2, "d_model": width, "n_heads": width // HEAD_WIDTH, "block_size": BLOCK_SIZE}
    for residual in ("block", "full"):
        config = ModelConfig(residual=residual, **shape)
        for chunk in (length, chunk_size):
            (blocks_alone, peak_alone), (blocks, peak) = (measure(count, config, length, chunk) for count in (1, ranks))
            print(
                f"{residual:6}chunks of {chunk:<6}"
                f"blocks {blocks_alone / MEGABYTE:.1f} → {blocks / MEGABYTE:.1f} ({blocks / blocks_alone:.3f}×), "
                f"peak {peak_alone / MEGABYTE:.0f} → {peak / MEGABYTE:.0f} ({peak / peak_alone:.2f}×)",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
