"""Attention Residuals (Kimi Team, arXiv:2603.15031): a softmax over earlier blocks, per token."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import key_logits, weighted_sum
from attnres_lens.models.schemes.two_phase import TwoPhase


def depth_attention(
    blocks: Sequence[Float[Tensor, "*tokens d"]], query: Float[Tensor, " d"], eps: float = 1e-6
) -> Float[Tensor, "*tokens d"]:
    """Return one reader's input, `Σ softmax_i(query · RMSNorm(b_i)) b_i`.

    This suits code that keeps its own list of blocks. `DepthAttention` is faster, since its readers share work.

    Args:
        blocks: The embedding, each finished block's sum, and the unfinished block's sum if there is one.
        query: The reader's query, already multiplied by its key norm's gain.
        eps: It is added to the mean square in the key norm.
    """
    scored = [key_logits(block, query[None], eps) for block in blocks]
    logits, values = zip(*scored, strict=True)
    mix, _ = weighted_sum(torch.cat(logits).softmax(dim=0), values)
    return mix


class DepthQuery(nn.Module):
    """This module holds one reader's parameters. Its weights pass through `hook_alpha` as [..., block]."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(d_model))
        self.key_gain = nn.Parameter(torch.ones(d_model))
        self.hook_alpha: nn.Module = nn.Identity()

    def forward(self, logits: Float[Tensor, " block *tokens"]) -> Float[Tensor, " block *tokens"]:
        """Turn the blocks' `logits` into weights, which a hook may see and change."""
        alpha = logits.softmax(dim=0).movedim(0, -1)
        return self.hook_alpha(alpha).movedim(-1, 0)


class DepthAttention(Scheme):
    """This scheme is Block AttnRes, or with a block size of 1, Full AttnRes. `Scheme` shows the loop that uses it.

    Only keys are normalised, and there is no 1/√d. Queries do not depend on the input, so a finished block is scored
    against all later queries at once. Each reader must therefore be read once, in order.

    The state is the effective queries, the finished blocks' logits as [reader still to come, block, ...], the
    finished blocks, and the unfinished block's sum if there is one.

    Args:
        d_model: The width of the stream.
        n_sublayers: How many sublayers the model has. There is one more reader, for the final norm.
        block_size: How many sublayers' outputs are summed into one block.
        eps: It is added to the mean square in the key norm.
    """

    softmax = True
    block_size: int

    def __init__(self, d_model: int, n_sublayers: int, block_size: int = 1, eps: float = 1e-6) -> None:
        super().__init__()
        require_count("d_model", d_model)
        require_count("n_sublayers", n_sublayers)
        require_count("block_size", block_size)
        self.block_size = block_size
        self.eps = eps
        self.readers = nn.ModuleList(DepthQuery(d_model) for _ in range(n_sublayers + 1))

    def queries(self) -> Float[Tensor, "reader d"]:
        """Return the effective queries, which are each reader's query times its key norm's gain."""
        readers: Any = self.readers
        queries = torch.stack([reader.query for reader in readers])
        gains = torch.stack([reader.key_gain for reader in readers])
        return at_least_float32(queries) * gains

    def start(self, embedding: Tensor) -> State:
        """Return the first state, in which the `embedding` is the only block and is scored for every reader."""
        queries = self.queries()
        logits, embedding = key_logits(embedding, queries, self.eps)
        return [queries, logits[:, None], embedding]

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the input of reader `index`, and the state to go on with.

        Args:
            state: What the last call returned.
            index: The next reader in turn. Any other raises an `InputError`.
        """
        queries, waiting_logits, *blocks = state
        next_reader = len(queries) - len(waiting_logits)
        if index != next_reader or next_reader == len(queries):
            raise InputError(
                f"Readers 0 to {len(queries) - 1} are read once each, in order, and each from the state that the last "
                f"call returned. This state is at reader {next_reader}; got {index}."
            )
        own_logits, later_logits = waiting_logits.split([1, len(waiting_logits) - 1])
        logits = own_logits.squeeze(0)
        if len(blocks) > len(logits):  # the unfinished block changes at every sublayer, so it is scored only now
            unfinished_logit, blocks[-1] = key_logits(blocks[-1], queries[index : index + 1], self.eps)
            logits = torch.cat([logits, unfinished_logit])
        mix, blocks = weighted_sum(self.readers[index](logits), blocks)
        return mix, [queries, later_logits, *blocks]

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Add a sublayer's output to its block, and return the new state. A block that is now finished is scored.

        Args:
            state: What the last call returned.
            output: What the sublayer produced.
            index: The next sublayer in turn.
        """
        queries, waiting_logits, *blocks = state
        if len(blocks) != 1 + math.ceil(index / self.block_size):
            raise InputError(f"Each sublayer is written once, in order; this state does not fit sublayer {index}.")
        begins_block = index % self.block_size == 0
        # Under autocast, sums stay in the embedding's precision, as a standard stream does.
        block = output.to(blocks[0].dtype) if begins_block else blocks.pop() + output
        if (index + 1) % self.block_size == 0:
            next_reader = len(queries) - len(waiting_logits)
            logits, block = key_logits(block, queries[next_reader:], self.eps)
            waiting_logits = torch.cat([waiting_logits, logits[:, None]], dim=1)
        return [queries, waiting_logits, *blocks, block]

    def reported(self, index: int, path: str) -> dict[str, Any]:
        """Say where the weights and the query of reader `index` are, given this module's `path` in the model."""
        reader = f"{path}.readers.{index}"
        return {"weights": f"{reader}.hook_alpha", "query": (f"{reader}.query", f"{reader}.key_gain")}

    def for_inference(self) -> Scheme:
        """Return the faster two-phase form, or this scheme itself if a subclass or a hook may change its formula.

        The faster form takes only the queries from here. It calls none of these modules, and never forms alpha.
        """
        if type(self) is not DepthAttention or _global_forward_hooks or _global_forward_pre_hooks:
            return self
        if not all(map(_is_as_built, self.readers.modules())):
            return self
        return TwoPhase(self.queries().detach(), self.block_size, self.eps)


def _is_as_built(module: nn.Module) -> bool:
    """Return whether a part of the readers has no forward hook and has not been replaced by a module of the user's."""
    # Classes are told by name, since importing TransformerLens for its HookPoint would slow down every retrofit.
    is_own = type(module).__name__ in ("ModuleList", "DepthQuery", "Identity", "HookPoint")
    return is_own and not module._forward_hooks and not module._forward_pre_hooks
