"""Two-phase inference: the finished blocks are read once per block, and each sublayer merges in the running sum."""

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import no_autocast


class TwoPhase(Scheme):
    """`DepthAttention`'s function, in few operations and without gradients.

    Phase 1 gives each of a block's readers its mix of the finished blocks, o₁ / ℓ₁, and ln Σ exp(logit) = m₁ + ln ℓ₁.
    With those, the online-softmax merge of a running sum `v` with logit m₂ is the interpolation
    `o₁ / ℓ₁ + sigmoid(m₂ − m₁ − ln ℓ₁) (v − o₁ / ℓ₁)`, which cannot overflow.

    The state is the finished blocks and their lengths, as [..., block, d] and [..., block, 1]; the two results of
    phase 1; and the running sum if there is one.
    """

    block_size: int

    def __init__(self, queries: Float[Tensor, "reader d"], block_size: int, eps: float) -> None:
        super().__init__()
        self.block_size = block_size
        # With √d in the queries, a key is v over its length √(‖v‖² + d eps): the hypotenuse of ‖v‖ and this floor.
        self.floor = queries.new_tensor(queries.shape[1] * eps).sqrt()
        queries = queries * queries.shape[1] ** 0.5
        self.by_block = [it.T for it in queries.split(block_size)]
        self.by_reader = queries[..., None].unbind()

    def start(self, embedding: Tensor) -> State:
        block = embedding[..., None, :]
        return self._phase_one(block, self._length(block), 0)

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        blocks, _, mixes, log_sums, *running = state
        place = index % self.block_size
        h = mixes.select(-2, place)
        if running:
            total = at_least_float32(running[0])
            with no_autocast(total):
                dot = total @ self.by_reader[index]
            h = h.lerp(total, dot.div_(self._length(total)).sub_(log_sums.select(-2, place)).sigmoid_())
        return h.to(blocks.dtype), state

    def write(self, state: State, output: Tensor, index: int) -> State:
        blocks, lengths, *_ = state
        total = output.to(blocks.dtype) if index % self.block_size == 0 else state[4] + output
        if (index + 1) % self.block_size:
            return [*state[:4], total]
        block = total[..., None, :]
        return self._phase_one(
            torch.cat([blocks, block], dim=-2),
            torch.cat([lengths, self._length(block)], dim=-2),
            (index + 1) // self.block_size,
        )

    def _length(self, values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(at_least_float32(values), dim=-1, keepdim=True).hypot_(self.floor)

    def _phase_one(self, blocks: Tensor, lengths: Tensor, number: int) -> State:
        values = at_least_float32(blocks)
        with no_autocast(values):
            logits = (values @ self.by_block[number]).div_(lengths).mT
            mixes = logits.softmax(dim=-1) @ values
        # With one sublayer to a block, nothing is ever merged.
        return [blocks, lengths, mixes, logits.logsumexp(dim=-1, keepdim=True) if self.block_size > 1 else logits]
