"""A stretch of weights on the wire: whole, or as the entries that changed, whichever is smaller.

Entries are compared and copied as integers, so every bit arrives as it was, those of NaN and of minus zero too.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.wire.weights_pb2 import Bucket

Bits = NDArray[np.signedinteger[Any]]

BUCKET_ENTRIES = 1 << 20
_BLOCK = 1 << 16


class ChecksumError(Exception):
    """The copy that a difference was applied to was not the one that it was taken against."""


def encode(new: Bits, old: Bits | None) -> Bucket:
    checksum = zlib.crc32(new.data)
    if old is not None:
        differs = new != old
        blocks = -(-len(new) // _BLOCK)
        if np.count_nonzero(differs) * (new.itemsize + 2) + 3 * blocks < new.nbytes:
            changed = np.flatnonzero(differs)
            counts = np.bincount(changed // _BLOCK, minlength=blocks).tolist()
            places = changed.astype("<u2").tobytes()
            return Bucket(values=new[changed].tobytes(), counts=counts, places=places, checksum=checksum)
    return Bucket(values=new.tobytes(), checksum=checksum)


def apply(bucket: Bucket, copy: Bits) -> None:
    values = np.frombuffer(bucket.values, copy.dtype)
    if bucket.counts:
        block_starts = np.repeat(np.arange(len(bucket.counts)) * _BLOCK, bucket.counts)
        copy[block_starts + np.frombuffer(bucket.places, "<u2")] = values
    else:
        copy[:] = values
    if zlib.crc32(copy.data) != bucket.checksum:
        raise ChecksumError
