import asyncio
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import grpc
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import REGISTRY

from headway.policy import buckets
from headway.policy.transfer import TransferFailedError, WeightClient, WeightServer
from headway.runtime import rpc
from headway.wire.weights_pb2 import WeightVersion
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server
from tests.support.specs import ACCESS

WHOLE = 2 * (1500 * 1001 + 4)


@given(st.sampled_from([np.int16, np.int32]), st.integers(1, 200_000), st.floats(0, 1), st.integers(0, 99))
def test_a_bucket_is_bit_exact_and_never_larger_than_the_whole(kind, length, share, seed):
    rng = np.random.default_rng(seed)
    old = rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, length, dtype=kind)
    new = np.where(rng.random(length) < share, ~old, old)
    bucket = buckets.encode(new, old)
    buckets.apply(bucket, old)
    assert np.array_equal(old, new) and bucket.ByteSize() <= new.nbytes + 16


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.tensors = {"large": torch.randn(1500, 1001), "odd": torch.tensor([torch.nan, -0.0, torch.inf])}
        self.tensors["scalar"] = torch.tensor(2.0)
        self.server, self.version = WeightServer(self.tensors, "bfloat16"), -1

    def step(self):
        self.tensors["large"] += 1e-5 * torch.randn(1500, 1001).sign()
        self.version += 1
        flat = self.server.take_spare()
        flat.fill(self.tensors)
        self.server.publish(flat, WeightVersion(version=self.version))

    def bits(self):
        return bits({name: tensor.bfloat16() for name, tensor in self.tensors.items()})


def bits(tensors):
    return {name: tensor.view(torch.int16).tolist() for name, tensor in tensors.items()}


@asynccontextmanager
async def over_tcp(trainer):
    server = grpc.aio.server()
    add_WeightsServicer_to_server(trainer.server, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield address
    await server.stop(None)


async def share_sent(client, address, trainer):
    before = REGISTRY.get_sample_value("headway_trainer_weight_bytes_total")
    async with client.newest(address) as fetched:
        assert fetched.weights.version == trainer.version and bits(fetched.flat.tensors) == trainer.bits()
    return (REGISTRY.get_sample_value("headway_trainer_weight_bytes_total") - before) / WHOLE


def test_the_next_version_comes_as_a_difference_and_a_later_one_whole():
    async def run():
        trainer, client, shares = Trainer(), WeightClient(ACCESS), []
        async with over_tcp(trainer) as address:
            for steps in (1, 1, 1, 2, 1):
                for _ in range(steps):
                    trainer.step()
                shares.append(await share_sent(client, address, trainer))
        return shares

    assert ["whole" if share >= 1 else 0 < share < 0.05 for share in asyncio.run(run())] == [
        *("whole", True, True, "whole", True)
    ]


def test_a_spoilt_copy_fails_its_checksum_and_is_then_replaced_whole():
    async def run():
        trainer, client = Trainer(), WeightClient(ACCESS)
        async with over_tcp(trainer) as address:
            trainer.step()
            async with client.newest(address) as fetched:
                fetched.flat.tensors["scalar"] += 1
            trainer.step()
            with pytest.raises(TransferFailedError):
                await share_sent(client, address, trainer)
            assert await share_sent(client, address, trainer) >= 1
        with pytest.raises(TransferFailedError):
            await share_sent(client, address, trainer)

    asyncio.run(run())


def test_a_replica_follows_a_trainer_that_comes_back_in_another_precision():
    async def run():
        trainer, client = Trainer(), WeightClient(ACCESS)
        for precision in ("bfloat16", "float32"):
            trainer.server = WeightServer(trainer.tensors, precision)
            trainer.step()
            async with over_tcp(trainer) as address, client.newest(address) as fetched:
                large = fetched.flat.tensors["large"]
        assert torch.equal(large, trainer.tensors["large"])

    asyncio.run(run())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the memory")
def test_shared_weights_do_not_count_if_the_trainer_lost_sight_of_their_reader(sockets):
    async def run():
        trainer, address = Trainer(), f"unix:{sockets}/weights"
        trainer.step()
        async with AsyncExitStack() as serving:
            await serving.enter_async_context(
                rpc.serving(address, ACCESS, partial(add_WeightsServicer_to_server, trainer.server))
            )
            async with WeightClient(ACCESS).newest(address):
                await serving.aclose()
                await asyncio.sleep(1)

    with pytest.raises(TransferFailedError):
        asyncio.run(run())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the memory")
def test_on_one_host_nothing_is_sent_and_memory_is_used_again_only_when_nobody_reads_it(sockets):
    async def run():
        trainer, address = Trainer(), f"unix:{sockets}/weights"
        async with rpc.serving(address, ACCESS, partial(add_WeightsServicer_to_server, trainer.server)):
            trainer.step()
            async with WeightClient(ACCESS).newest(address) as fetched:
                first = trainer.bits()
                for _ in range(3):
                    trainer.step()
                assert bits(fetched.flat.tensors) == first
            assert await share_sent(WeightClient(ACCESS), address, trainer) == 0
            async with asyncio.timeout(30):
                while trainer.server.newest.readers:
                    await asyncio.sleep(0.01)
            used = trainer.server.newest.flat
            trainer.step()
            trainer.step()
            assert trainer.server.newest.flat is used

    asyncio.run(run())
