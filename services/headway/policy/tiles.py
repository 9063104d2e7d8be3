"""What the Triton kernels share: their tiles, and softmax taken over one tile of keys at a time."""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(-1e30)
"""The score of a key that must not be seen. Minus infinity would make NaN of a tile that has only such keys."""


def padded(size: int) -> int:
    """The side of a tile that holds this many, and that a matrix product takes."""
    return max(16, int(triton.next_power_of_2(size)))


def tokens_in_a_tile(head_size: int, itemsize: int) -> int:
    """The most that leave a few tiles in flight within the 99 KB of shared memory that every GPU since Ampere has."""
    return max(16, min(64, 16384 // (padded(head_size) * itemsize)))


@triton.jit
def load_rows(
    base: tl.tensor, rows: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows of an array that is SIZE wide, padded with zeros."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(base + rows.to(tl.int64)[:, None] * SIZE + columns, wanted[:, None] & (columns < SIZE), 0.0)


@triton.jit
def store_rows(
    base: tl.tensor, rows: tl.tensor, wanted: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(base + rows.to(tl.int64)[:, None] * SIZE + columns, tile, wanted[:, None] & (columns < SIZE))


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Float32 stays float32, where Triton would round it to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def absorb(
    scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, attended: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more tile into each query's highest score, sum of weights and weighted sum. Scores are to base 2."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    return new_top, total * fading + tl.sum(weights, 1), attended * fading[:, None] + product(weights, values)
