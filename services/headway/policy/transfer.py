"""Weight versions, and their way from the trainer to an engine."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import grpc
import torch
from google.protobuf.empty_pb2 import Empty
from torch import Tensor

from headway.policy.hardware import DTYPES
from headway.runtime import rpc
from headway.wire.weights_pb2 import Manifest, TensorInfo, WeightChunk, WeightVersion
from headway.wire.weights_pb2_grpc import WeightsServicer, WeightsStub

_CHUNK_BYTES = 2 << 20


@dataclass(frozen=True)
class Snapshot:
    """Weights in host memory, which nothing changes afterwards."""

    weights: WeightVersion
    tensors: Mapping[str, Tensor]


def copy_to_host(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


class WeightServer(WeightsServicer):
    def __init__(self) -> None:
        self.newest: Snapshot | None = None

    async def Fetch(self, request: Empty, context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[WeightChunk]:
        if not (snapshot := self.newest):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "no weights are published yet")
        infos = [
            TensorInfo(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)
            for name, tensor in snapshot.tensors.items()
        ]
        yield WeightChunk(manifest=Manifest(weights=snapshot.weights, tensors=infos))
        for tensor in snapshot.tensors.values():
            for piece in _pieces(tensor):
                yield WeightChunk(data=bytes(piece))


async def fetch_weights(address: str) -> Snapshot:
    """The trainer's newest weights, whole or not at all."""
    async with rpc.channel(address) as channel:
        chunks = aiter(WeightsStub(channel).Fetch(Empty()))
        manifest = (await anext(chunks)).manifest
        tensors = {info.name: torch.empty(tuple(info.shape), dtype=DTYPES[info.dtype]) for info in manifest.tensors}
        for tensor in tensors.values():
            for piece in _pieces(tensor):
                piece[:] = (await anext(chunks)).data
    return Snapshot(manifest.weights, tensors)


def _pieces(tensor: Tensor) -> list[memoryview]:
    raw = tensor.view(-1).view(torch.uint8).numpy().data
    return [raw[start : start + _CHUNK_BYTES] for start in range(0, len(raw), _CHUNK_BYTES)]
