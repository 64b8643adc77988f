"""Discovery's time and peak memory beside the model's own: `python benchmarks/discovery.py`.

The models are in bfloat16, with random weights. Memory is that of tensors, as torch's profiler counts it.
"""

import gc
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
import tyro
from measuring import hardware
from torch.profiler import ProfilerActivity, profile

import attnres_lens as al

#: Each has about 150M parameters. Width, width of the MLP, layers, and size of the vocabulary.
SHAPES = {"wide": (1024, 2816, 7, 32_000), "deep": (576, 1536, 31, 49_152)}
N_SEQUENCES = 4


def llama(width: int, mlp_width: int, n_layers: int, vocabulary: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=n_layers,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        tie_word_embeddings=width < 1024,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def seconds(run: Callable[[], Any]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def peak_bytes(run: Callable[[], Any]) -> int:
    """Return the most bytes that are held at once in tensors that `run` makes."""
    gc.collect()  # or what an earlier run left could be used again, and would not be counted
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def measure(name: str, n_tokens: int) -> str:
    """Return one row of the table."""
    torch.manual_seed(0)
    model = llama(*SHAPES[name])
    ids = torch.randint(model.config.vocab_size, (N_SEQUENCES, n_tokens // N_SEQUENCES))
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    with torch.no_grad():
        forward = seconds(lambda: model(ids))
    first = seconds(lambda: al.find_wiring(model, ids))
    again = seconds(lambda: al.find_wiring(model, ids))
    model.changed = True  # so that the wiring is searched for once more
    peak = peak_bytes(lambda: al.find_wiring(model, ids))
    return (
        f"| {name}: {model.num_parameters() / 1e6:.0f}M, {model.config.num_hidden_layers} layers "
        f"| {model_bytes / 1e6:.0f} MB | {peak / 1e6:.0f} MB, {peak / model_bytes:.2f}× "
        f"| {forward:.2f} s | {first:.2f} s, {first / forward:.1f}× | {again:.2f} s |"
    )


def main(shapes: tuple[str, ...] = tuple(SHAPES), n_tokens: int = 128) -> None:
    print(f"{hardware(torch.device('cpu'))}; times are of the CPU; the forward pass has {n_tokens} tokens")
    print("| model | its weights | discovery's peak | forward pass | discovery | a second time |")
    print("|---|---|---|---|---|---|")
    for name in shapes:
        print(measure(name, n_tokens), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
