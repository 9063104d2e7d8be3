import asyncio

import grpc

from headway.runtime import rpc
from headway_operator.keys import SECRET, RunKeys
from headway_operator.names import RunRef
from tests.support.calls import answers_to_every_call

RUN = RunRef("team", "sums", "one uid")


def test_a_restarted_operator_gets_in_over_tls_and_neither_another_run_nor_another_operator(sockets):
    first, again = (RunKeys.of(b"key", RUN) for _ in range(2))
    others = RunKeys.of(b"key", RunRef("team", "sums", "another uid")), RunKeys.of(b"another key", RUN)
    assert first.name == again.name and len({keys.name for keys in (first, *others)}) == 3
    for name, text in first.content.items():
        (sockets / name).write_text(text)
    address = f"unix:{sockets}/server"

    async def answers(secret_of, authority_of):
        authority = authority_of and authority_of.access(tls=True).tls[rpc.AUTHORITY]
        return await asyncio.to_thread(answers_to_every_call, address, secret_of.content[SECRET], authority)

    async def scenario():
        async with rpc.serving(address, rpc.Access.of(first.content[SECRET], sockets)):
            assert await answers(again, again) == {grpc.StatusCode.UNIMPLEMENTED}
            assert await answers(again, None) == {grpc.StatusCode.UNAVAILABLE}
            for other in others:
                assert await answers(other, again) == {grpc.StatusCode.UNAUTHENTICATED}
                assert await answers(again, other) == {grpc.StatusCode.UNAVAILABLE}

    asyncio.run(scenario())
