"""Finding the ids in a .npy or .bin file, and refusing a file that would be misread."""

from pathlib import Path

import numpy as np

from attnres_lens.errors import InputError
from attnres_lens.text import binary_format
from attnres_lens.training.tokens import SCAN_TOKENS, TokenShard

#: llm.c and modded-nanogpt begin a .bin file with 256 int32: one of these numbers, a version, and the count of tokens.
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
LLMC_HEADER_BYTES = 1024

#: With fewer ids than these, chance alone could make the even places look unlike the odd ones.
FEWEST_TO_COMPARE_LARGEST = 64
FEWEST_TO_COMPARE_MEANS = 4096


def open_token_file(path: Path, token_dtype: str | None) -> TokenShard:
    """Return where the ids lie in a token file. A file's own header counts for more than its name.

    Args:
        path: An array written by `np.save`, a file in llm.c's format, or bare little-endian ids.
        token_dtype: The type of bare ids, which the file cannot say itself.
    """
    with path.open("rb") as file:
        start = file.read(12)
    if start.startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy":
        return _numpy_array(path)
    format_name = binary_format(path)
    if format_name is not None:
        raise InputError(f"{path} does not hold bare token ids: it is {format_name}. Save the ids with np.save.")
    if len(start) == 12:
        magic_number, _, count = np.frombuffer(start, "<i4").tolist()
        if magic_number in LLMC_DTYPES:
            return _llmc_ids(path, np.dtype(LLMC_DTYPES[magic_number]), count)
    return _bare_ids(path, token_dtype)


def _numpy_array(path: Path) -> TokenShard:
    """Return the ids of an array. If it has several rows, they follow each other."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of plain numbers: {error}") from error
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} holds {array.dtype}, but token ids are whole numbers.")
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored by columns. Save np.ascontiguousarray of it.")
    if path.stat().st_size > array.offset + array.nbytes:
        raise InputError(f"{path} goes on after its first array. Save each array in a file of its own.")
    return TokenShard(path, array.dtype, array.offset, array.size)


def _llmc_ids(path: Path, dtype: np.dtype, count: int) -> TokenShard:
    size = path.stat().st_size
    if size != LLMC_HEADER_BYTES + count * dtype.itemsize:
        raise InputError(f"The header of {path} promises {count:,} tokens, which its {size:,} bytes are not.")
    return TokenShard(path, dtype, LLMC_HEADER_BYTES, count)


def _bare_ids(path: Path, token_dtype: str | None) -> TokenShard:
    if token_dtype is None:
        raise InputError(f"{path} does not say how wide its ids are. Pass --token-dtype; nanoGPT writes uint16.")
    dtype = np.dtype(token_dtype).newbyteorder("<")
    size = path.stat().st_size
    if size % dtype.itemsize:
        raise InputError(f"{path} has {size:,} bytes, which is no whole number of {token_dtype}. Check --token-dtype.")
    shard = TokenShard(path, dtype, 0, size // dtype.itemsize)
    if shard.count >= FEWEST_TO_COMPARE_LARGEST and _are_halves_of_wider_ids(shard.cut(0, SCAN_TOKENS).read()):
        raise InputError(
            f"Read as {token_dtype}, every second id of {path} is 0 or small, like the upper half of a wider id. "
            f"Pass a wider --token-dtype. If {token_dtype} is right, save the ids with np.save, which states the type."
        )
    return shard


def _are_halves_of_wider_ids(ids: np.ndarray) -> bool:
    """Tell whether the ids at odd places are far smaller than those at even places. In real text they are alike."""
    lower_halves, upper_halves = ids[0::2], ids[1::2]
    largest_upper = int(upper_halves.max())
    if largest_upper == 0 or np.quantile(lower_halves, 0.75) > 4 * largest_upper:
        return True
    # The upper byte of a 16-bit id can be large, but frequent tokens have low ids, so its mean is small.
    if ids.itemsize == 1 and len(ids) >= FEWEST_TO_COMPARE_MEANS:
        return bool(lower_halves.mean() > 2 * upper_halves.mean())
    return False
