"""Two-phase inference: the finished blocks are read once per block, and each sublayer merges in the running sum."""

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import no_autocast


class TwoPhase(Scheme):
    """This scheme computes what `DepthAttention` does, in few operations and without gradients.

    Phase 1 gives each of a block's readers its mix of the finished blocks, o₁ / ℓ₁, and ln Σ exp(logit) = m₁ + ln ℓ₁.
    With those, the online-softmax merge of a running sum `v` with logit m₂ is the interpolation
    `o₁ / ℓ₁ + sigmoid(m₂ − m₁ − ln ℓ₁) (v − o₁ / ℓ₁)`, which cannot overflow.

    The state is the finished blocks and their lengths, as [..., block, d] and [..., block, 1]; the two results of
    phase 1; and the running sum if there is one.
    """

    block_size: int

    def __init__(self, queries: Float[Tensor, "reader d"], block_size: int, eps: float) -> None:
        super().__init__()
        self.queries, self.block_size, self.eps = queries, block_size, eps
        width = queries.shape[1]
        # With √d in the queries, a key is v over its length √(‖v‖² + d eps): the hypotenuse of ‖v‖ and this floor.
        self.floor = queries.new_tensor(width * eps).sqrt()
        queries = queries * width**0.5
        self.queries_of_block = [block_queries.T for block_queries in queries.split(block_size)]
        self.query_of_reader = queries[..., None].unbind()

    def start(self, embedding: Tensor) -> State:
        """Run phase 1 for the first block's readers, which see only the `embedding`."""
        block = embedding[..., None, :]
        return self._phase_one(block, self._length(block), 0)

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Run phase 2: merge the running sum, if there is one, into the mix that phase 1 made for reader `index`."""
        blocks, _, mixes, log_sums, *running = state
        place_in_block = index % self.block_size
        mix = mixes.select(-2, place_in_block)
        if running:
            running_sum = at_least_float32(running[0])
            with no_autocast(running_sum):
                logit = running_sum @ self.query_of_reader[index]
            logit.div_(self._length(running_sum))
            share = logit.sub_(log_sums.select(-2, place_in_block)).sigmoid_()
            mix = mix.lerp(running_sum, share)
        return mix.to(blocks.dtype), state

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Add `output` to the running sum. If that finishes a block, run phase 1 for the next block's readers."""
        blocks, lengths, mixes, log_sums, *running = state
        running_sum = running[0] + output if running else output.to(blocks.dtype)
        if (index + 1) % self.block_size:
            return [blocks, lengths, mixes, log_sums, running_sum]
        block = running_sum[..., None, :]
        blocks = torch.cat([blocks, block], dim=-2)
        lengths = torch.cat([lengths, self._length(block)], dim=-2)
        return self._phase_one(blocks, lengths, (index + 1) // self.block_size)

    def _length(self, values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(at_least_float32(values), dim=-1, keepdim=True).hypot_(self.floor)

    def _phase_one(self, blocks: Tensor, lengths: Tensor, next_block: int) -> State:
        values = at_least_float32(blocks)
        with no_autocast(values):
            logits = (values @ self.queries_of_block[next_block]).div_(lengths).mT
            mixes = logits.softmax(dim=-1) @ values
        # With one sublayer to a block nothing is ever merged, so any tensor can fill the place of the sums.
        log_sums = logits.logsumexp(dim=-1, keepdim=True) if self.block_size > 1 else logits
        return [blocks, lengths, mixes, log_sums]
