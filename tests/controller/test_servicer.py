"""The controller over real gRPC and Redis."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from headway.controller.coordinator import Coordinator
from headway.controller.incarnation import Rows
from headway.controller.servicer import Controller
from headway.runtime import rpc
from headway.runtime.exchange import Exchange
from headway.runtime.storage.history import SupersededError
from headway.runtime.watchdog import Watchdog
from headway.tasks.data import Dataset
from headway.trainer.link import Link, MustJoinError
from headway.wire.control_pb2 import JoinRequest, ReplicaStatus
from headway.wire.control_pb2_grpc import ControllerStub, add_ControllerServicer_to_server
from headway.wire.episodes_pb2 import Incarnation, Ref
from headway.wire.weights_pb2 import WeightVersion
from tests.support.specs import ACCESS, SYNCHRONOUS, make_spec


def weights(owner=1, join=1):
    return WeightVersion(run="run", incarnation=Incarnation(owner=owner, join=join))


@pytest.fixture
def controller(sockets, redis_url):
    (sockets / "data.jsonl").write_text('{"prompt": "hi"}\n')
    spec, address = make_spec(algorithm={"promptsPerStep": 1}, adaptiveAsync=SYNCHRONOUS), f"unix:{sockets}/controller"

    @asynccontextmanager
    async def serve():
        exchange = Exchange(redis_url, "run")
        servicer = Controller(spec, "run", Dataset(str(sockets / "data.jsonl")), exchange)
        tasks = [asyncio.create_task(loop) for loop in (servicer.collect(), servicer.watch(Watchdog(60)))]
        add = partial(add_ControllerServicer_to_server, servicer)
        async with asyncio.timeout(60), rpc.serving(address, ACCESS, add), rpc.channel(address, ACCESS) as channel:
            yield Link(channel, ACCESS), ControllerStub(channel), exchange
        for task in tasks:
            task.cancel()
        await exchange.close()

    return serve


async def take_a_lease(stub, held):
    call = stub.Attach(metadata=ACCESS.metadata)
    await call.write(ReplicaStatus(weights=held))
    while not (directive := await call.read()).leases:
        pass
    return call, Ref(run=held.run, incarnation=held.incarnation, attempt=directive.leases[0].attempt, rewards=[1])


async def wait_for_batch(link, held):
    while not (batch := await link.next_batch(held)):
        pass
    return batch


def test_only_the_latest_incarnation_is_heard(controller):
    async def scenario():
        async with controller() as (link, stub, exchange):
            with pytest.raises(MustJoinError):
                await link.next_batch(weights())
            await link.join(JoinRequest(weights=weights(1, 5)))
            _first, old = await take_a_lease(stub, weights(1, 5))
            await link.join(JoinRequest(weights=weights(2, 1)))
            _second, new = await take_a_lease(stub, weights(2, 1))
            assert old.attempt == new.attempt
            with pytest.raises(MustJoinError):
                await link.next_batch(weights(1, 5))
            with pytest.raises(SupersededError):
                await link.join(JoinRequest(weights=weights(1, 6)))
            await exchange.scored.add(old)
            await exchange.scored.add(new)
            assert list((await wait_for_batch(link, weights(2, 1))).refs) == [new]

    asyncio.run(scenario())


def test_a_replica_that_leaves_costs_a_new_attempt_and_no_join(controller):
    async def scenario():
        async with controller() as (link, stub, exchange):
            await link.join(JoinRequest(weights=weights()))
            call, first = await take_a_lease(stub, weights())
            call.cancel()
            _call, second = await take_a_lease(stub, weights())
            assert (second.attempt.draw, second.attempt.number) == (first.attempt.draw, 2)
            await exchange.scored.add(second)
            assert list((await wait_for_batch(link, weights())).refs) == [second]

    asyncio.run(scenario())


@pytest.mark.parametrize("loss", ["payload", "streams"])
def test_losing_a_payload_or_a_stream_asks_for_a_join(controller, loss):
    async def scenario():
        async with controller() as (link, stub, exchange):
            await link.join(JoinRequest(weights=weights()))
            _call, ref = await take_a_lease(stub, weights())
            ref.lost = True
            await (exchange.scored.add(ref) if loss == "payload" else exchange.clear())
            with pytest.raises(MustJoinError):
                await wait_for_batch(link, weights())

    asyncio.run(scenario())


def test_a_ref_that_redis_lost_costs_a_new_attempt_and_no_join(controller):
    async def scenario():
        async with controller() as (link, stub, _):
            await link.join(JoinRequest(weights=weights()))
            call, ref = await take_a_lease(stub, weights())
            await call.write(ReplicaStatus(weights=weights(), generated=[ref.attempt]))
            while not (directive := await call.read()).leases:
                pass
            assert (directive.leases[0].attempt.draw, directive.leases[0].attempt.number) == (ref.attempt.draw, 2)

    asyncio.run(scenario())


def test_long_rows_go_out_a_few_to_a_message():
    spec, row = make_spec(algorithm={"promptsPerStep": 8}, adaptiveAsync=SYNCHRONOUS), {"prompt": "x" * (3 << 20)}
    core = Coordinator(spec, "run", Rows(1, "data"), lambda _: row, lambda: 0)
    with core.joining(JoinRequest(weights=weights())):
        core.attach(0)
    core.hear(0, ReplicaStatus(weights=weights()))
    core.grant_leases()
    assert [len(core.directive(0).leases) for _ in range(5)] == [2, 2, 2, 2, 0]
