import asyncio
import json
from functools import partial

import pytest
import torch

from headway.episodes.outcome import DrawFailedError, Outcome
from headway.policy.transfer import Snapshot, WeightServer, copy_to_host, fetch_weights
from headway.rollout.engines.builtin import BuiltinEngine
from headway.rollout.engines.interface import Answer, Request
from headway.rollout.single_turn import play
from headway.runtime import rpc
from headway.tasks.chat import Chat
from headway.trainer.learner import Learner
from headway.wire.control_pb2 import Lease, Sampling
from headway.wire.weights_pb2 import WeightVersion
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server
from tests.support.reference import policy_of, random_ids, scored_group
from tests.support.specs import make_spec


def test_tied_weights_stay_right_over_two_updates_sent_by_grpc(tiny_model, sockets):
    """Pitfall 8."""
    learner = Learner(policy_of(tiny_model()), make_spec(algorithm={"learningRate": 0.01}))
    assert learner.policy.head.weight is learner.policy.model.get_input_embeddings().weight
    prompt, server, address = random_ids(9, 0), WeightServer(), f"unix:{sockets}/weights"

    async def train():
        engine = BuiltinEngine.load(tiny_model(), "float32")
        working, results = asyncio.create_task(engine.run()), []
        async with rpc.serving(address, partial(add_WeightsServicer_to_server, server)):
            for version in range(3):
                answers = await engine.generate(Request(prompt, 4, 8, 1.0, frozenset(), version))
                results.append(learner.step([scored_group(prompt, answers, [0, 1, 0, 1])], version).metrics)
                tensors = copy_to_host(learner.policy.named_weights(), torch.float32)
                server.newest = Snapshot(WeightVersion(version=version + 1), tensors)
                fetched = await fetch_weights(address)
                await engine.update_weights(fetched.tensors, fetched.weights.version)
        working.cancel()
        return results

    for metrics in asyncio.run(train()):
        assert metrics["grad_norm"] > 0
        assert metrics["version_gap_max"] == 0
        assert metrics["logprob_gap"] < 1e-4


def test_tensors_larger_than_a_message_arrive_bit_for_bit(sockets):
    tensors = {"large": torch.randn(1500, 1001), "small": torch.randn(3).bfloat16(), "scalar": torch.tensor(2.0)}
    server, address = WeightServer(), f"unix:{sockets}/weights"
    server.newest = Snapshot(WeightVersion(version=7), tensors)

    async def fetch():
        async with rpc.serving(address, partial(add_WeightsServicer_to_server, server)):
            return await fetch_weights(address)

    fetched = asyncio.run(fetch())
    assert fetched.weights.version == 7
    torch.testing.assert_close(fetched.tensors, tensors, atol=0, rtol=0)


@pytest.mark.parametrize("answers", [[], [Answer(), Answer()]])
def test_an_engine_that_returns_nothing_fails_the_draw(tiny_model, answers):
    """Pitfall 23. The controller's tests take it from here."""

    class Silent:
        async def generate(self, request):
            return answers

    lease = Lease(row_json=json.dumps({"prompt": "hi"}), sampling=Sampling(answers=2, max_tokens=4, temperature=1))
    with pytest.raises(DrawFailedError) as raised:
        asyncio.run(play(lease, Chat(tiny_model()), Silent()))
    assert raised.value.outcome == Outcome.EMPTY_ANSWER
