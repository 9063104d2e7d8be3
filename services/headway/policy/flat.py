"""A model's weights as one array in host memory, which another process on this host can map."""

import math
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from headway.policy.buckets import BUCKET_ENTRIES, Bits
from headway.policy.hardware import DTYPES
from headway.wire.weights_pb2 import Manifest, TensorInfo

_SAME_WIDTH = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


def manifest_of(tensors: Mapping[str, Tensor], precision: str) -> Manifest:
    return Manifest(
        dtype=precision, tensors=[TensorInfo(name=name, shape=each.shape) for name, each in tensors.items()]
    )


class FlatWeights:
    def __init__(self, manifest: Manifest, memory: mmap.mmap, path: str = "") -> None:
        self.precision = manifest.dtype
        self.path = path
        """Empty unless another process can map it."""
        self._array = torch.frombuffer(memory, dtype=DTYPES[manifest.dtype])
        parts = self._array.split([math.prod(info.shape) for info in manifest.tensors])
        self.tensors = {
            info.name: part.view(tuple(info.shape)) for info, part in zip(manifest.tensors, parts, strict=True)
        }

    @classmethod
    def allocate(cls, manifest: Manifest) -> Self:
        size = DTYPES[manifest.dtype].itemsize * sum(math.prod(info.shape) for info in manifest.tensors)
        if sys.platform != "linux":
            return cls(manifest, mmap.mmap(-1, size))
        # Unlike a file in /dev/shm, this cannot outlive a killed run, nor meet a container's 64 MB limit.
        descriptor = os.memfd_create("headway-weights")
        os.ftruncate(descriptor, size)
        made = cls(manifest, mmap.mmap(descriptor, size), f"/proc/{os.getpid()}/fd/{descriptor}")
        weakref.finalize(made, os.close, descriptor)
        return made

    @classmethod
    def map(cls, manifest: Manifest) -> Self:
        with Path(manifest.shared_memory).open("rb") as file:
            # Private, so that nothing on this side can change the trainer's copy. Pages are still shared until written.
            return cls(manifest, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        for name, ours in self.tensors.items():
            theirs = tensors[name].detach()
            # torch would bring float32 from a GPU and round it here, which is twice the bytes on a slower processor.
            ours.copy_(theirs if theirs.is_cpu else theirs.to(ours.dtype))

    def buckets(self) -> Iterator[Bits]:
        bits = self._array.view(_SAME_WIDTH[self._array.dtype]).numpy()
        return (bits[start : start + BUCKET_ENTRIES] for start in range(0, len(bits), BUCKET_ENTRIES))
