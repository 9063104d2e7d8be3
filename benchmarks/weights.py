"""What one weight update costs, by each route: python -m benchmarks.weights [MODEL]"""

import asyncio
import secrets
import socket
import sys
import tempfile
import time
from functools import partial

import torch
from prometheus_client import REGISTRY

from benchmarks.trial import Trial
from benchmarks.workloads import MODEL
from headway.policy.hardware import Hardware
from headway.policy.loading import load_policy
from headway.policy.transfer import WeightClient, WeightServer
from headway.runtime import rpc
from headway.spec.models import Model
from headway.tasks.model_files import fetch_model
from headway.wire.weights_pb2 import WeightVersion
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server


def sent_bytes() -> float:
    return REGISTRY.get_sample_value("headway_trainer_weight_bytes_total") or 0


async def measure(name: str, folder: str) -> None:
    weights = load_policy(fetch_model(Model(name=name)), Hardware.detect(), torch.float32).named_weights()
    for weight in weights.values():
        # Stored weights sit in the middle of bfloat16's steps, where no small update shows. Trained ones lie anywhere.
        weight.mul_(1 + (torch.rand_like(weight) - 0.5) / 32)
    engine = {name: weight.bfloat16() for name, weight in weights.items()}
    whole, server = sum(each.nbytes for each in engine.values()), WeightServer(weights, "bfloat16")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        tcp, unix = f"127.0.0.1:{probe.getsockname()[1]}", f"unix:{folder}/weights"
    access = rpc.Access(secrets.token_hex())
    add, following = partial(add_WeightsServicer_to_server, server), WeightClient(access)
    async with rpc.serving(tcp, access, add), rpc.serving(unix, access, add):
        for version in range(3):
            for weight in weights.values():  # Adam moves an entry by about its learning rate at most.
                weight.add_(torch.randn_like(weight).sign(), alpha=Trial.learning_rate)
            flat = server.take_spare()
            flat.fill(weights)
            server.publish(flat, WeightVersion(version=version))
            routes = {
                "whole": (WeightClient(access), tcp),
                "difference": (following, tcp),
                "shared": (WeightClient(access), unix),
            }
            for route, (client, address) in routes.items():
                began, before = time.monotonic(), sent_bytes()
                async with client.newest(address) as fetched:
                    for key, tensor in engine.items():
                        tensor.copy_(fetched.flat.tensors[key])
                seconds, share = time.monotonic() - began, (sent_bytes() - before) / whole
                exact = all(torch.equal(engine[key], weight.bfloat16()) for key, weight in weights.items())
                if version == 2:
                    print(f"{route:<12}{seconds:6.2f} s  {share:7.2%} of {whole / 1e6:.0f} MB sent  exact: {exact}")
                for tensor in engine.values():
                    tensor.zero_()


if __name__ == "__main__":
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        asyncio.run(measure(sys.argv[1] if len(sys.argv) > 1 else MODEL, scratch))
