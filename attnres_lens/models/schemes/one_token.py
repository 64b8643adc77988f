"""Depth attention for decoding, where calling an operation costs more than its arithmetic does."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models.schemes.interface import Scheme, State
from attnres_lens.models.schemes.products import no_autocast
from attnres_lens.models.schemes.two_phase import TwoPhase


def for_decoding(scheme: Scheme, n_sublayers: int) -> Scheme:
    """Return the fastest form of a scheme for one token per sequence.

    Args:
        scheme: What `for_inference` has returned.
        n_sublayers: How many outputs a pass writes. The queries do not tell, since two sublayers may share a reader.
    """
    if type(scheme) is not TwoPhase:
        return scheme
    return OneToken(scheme.queries, n_sublayers, scheme.block_size, scheme.eps)


class BlockBuffer:
    """This holds the blocks of one token per sequence, and every view of them that a pass needs.

    With √d in the queries, a key is v over its length √(‖v‖² + d eps). Each block has one more channel, which always
    holds √(d eps), so that a single norm gives that length.
    """

    def __init__(self, queries: Float[Tensor, "reader d"], n_blocks: int, n_sequences: int, eps: float) -> None:
        width = queries.shape[1]
        self.n_sequences = n_sequences
        #: This block was written last. Those after it hold nothing of the present token.
        self.newest = 0
        padded = queries.new_full((n_blocks, n_sequences, 1, width + 1), math.sqrt(width * eps))
        blocks = padded[..., :width]
        lengths = queries.new_empty(n_blocks, n_sequences, 1, 1)
        scaled_queries = queries * math.sqrt(width)
        self.queries = scaled_queries[:, None, None].expand(-1, n_sequences, 1, width).unbind()
        #: For each block: its values, the same with the added channel, and its length.
        self.slots = list(zip(blocks.unbind(), padded.unbind(), lengths.unbind(), strict=True))
        values = blocks.squeeze(2).transpose(0, 1)
        columns = values.mT
        length_rows = lengths.squeeze(2).permute(1, 2, 0)
        #: For each block, all up to it: as [sequence, block, d], the same transposed, and their lengths.
        self.up_to = [(values[:, :end], columns[..., :end], length_rows[..., :end]) for end in range(1, n_blocks + 1)]


class OneToken(Scheme):
    """This scheme computes what `DepthAttention` does for [batch, 1, d], in six operations per sublayer.

    Two phases would read less memory, but need more calls. For the same reason, the blocks are not in the state but in
    a buffer that the next token uses again. So it serves one pass at a time, without gradients.

    A reader sees whatever has been written so far. In a parallel layer, that is less than its index would suggest.
    """

    block_size: int

    def __init__(self, queries: Float[Tensor, "reader d"], n_sublayers: int, block_size: int, eps: float) -> None:
        super().__init__()
        self.n_blocks = 1 + math.ceil(n_sublayers / block_size)
        self.queries, self.block_size, self.eps = queries, block_size, eps
        self.buffer: BlockBuffer | None = None

    def start(self, embedding: Float[Tensor, "batch 1 d"]) -> State:
        """Make the `embedding` the first block. The state is the embedding, whose dtype the readers get."""
        if self.buffer is None or self.buffer.n_sequences != len(embedding):
            queries = self.queries.to(at_least_float32(embedding).dtype)
            self.buffer = BlockBuffer(queries, self.n_blocks, len(embedding), self.eps)
        self.without_autocast = no_autocast(embedding)
        self._put(embedding, 0, begins_block=True)
        return [embedding]

    def read(self, state: State, index: int) -> tuple[Tensor, State]:
        """Return the mix that reader `index` makes of the blocks so far."""
        assert self.buffer is not None
        values, columns, lengths = self.buffer.up_to[self.buffer.newest]
        with self.without_autocast:
            logits = torch.bmm(self.buffer.queries[index], columns).div_(lengths)
            mix = torch.bmm(logits.softmax(-1), values)
        dtype = state[0].dtype
        return mix if mix.dtype == dtype else mix.to(dtype), state

    def write(self, state: State, output: Tensor, index: int) -> State:
        """Begin a new block with `output`, or add it to the unfinished one."""
        self._put(output, 1 + index // self.block_size, begins_block=index % self.block_size == 0)
        return state

    def _put(self, source: Tensor, block: int, begins_block: bool) -> None:
        assert self.buffer is not None
        values, padded, length = self.buffer.slots[block]
        if begins_block:
            values.copy_(source)
            self.buffer.newest = block
        else:
            values.add_(source)
        torch.linalg.vector_norm(padded, dim=-1, keepdim=True, out=length)
