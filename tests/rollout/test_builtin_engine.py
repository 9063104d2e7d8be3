import asyncio
import json
from functools import partial

import pytest

from headway.episodes.outcome import DrawFailedError, Outcome
from headway.policy.memory import Tenants
from headway.policy.transfer import WeightClient, WeightServer
from headway.rollout.engines.builtin import BuiltinEngine
from headway.rollout.engines.interface import Answer, Request
from headway.rollout.single_turn import play
from headway.runtime import rpc
from headway.spec.models import Model
from headway.tasks.chat import Chat
from headway.wire.control_pb2 import Lease, Sampling
from headway.wire.weights_pb2 import WeightVersion
from headway.wire.weights_pb2_grpc import add_WeightsServicer_to_server
from tests.support.reference import learner_for, policy_of, random_ids, scored_group
from tests.support.specs import ACCESS, make_spec


def test_tied_weights_stay_right_over_two_updates(tiny_model, sockets):
    """Pitfall 8."""
    learner = learner_for(policy_of(tiny_model()), make_spec(algorithm={"learningRate": 0.01}))
    assert learner.policy.head.weight is learner.policy.model.get_input_embeddings().weight
    server = WeightServer(learner.policy.named_weights(), "float32")
    prompt, address = random_ids(9, 0), f"unix:{sockets}/weights"

    async def train():
        engine = BuiltinEngine.load(tiny_model(), Model(name="m", precision="float32"), Tenants(1, True))
        working, results = asyncio.create_task(engine.run()), []
        async with rpc.serving(address, ACCESS, partial(add_WeightsServicer_to_server, server)):
            for version in range(3):
                answers = await engine.generate(Request(prompt, 4, 8, 1.0, frozenset(), version))
                results.append(learner.step([scored_group(prompt, answers, [0, 1, 0, 1])], version).metrics)
                flat = server.take_spare()
                flat.fill(learner.policy.named_weights())
                server.publish(flat, WeightVersion(version=version + 1))
                async with WeightClient(ACCESS).newest(address) as fetched:
                    await engine.update_weights(fetched.flat.tensors, fetched.weights.version)
        working.cancel()
        return results

    for metrics in asyncio.run(train()):
        assert metrics["grad_norm"] > 0
        assert metrics["version_gap_max"] == 0
        assert metrics["logprob_gap"] < 1e-4


def test_a_group_too_large_for_the_cache_is_sampled_in_parts_with_the_same_answers(tiny_model, monkeypatch):
    request = Request(random_ids(9, 0), 5, 8, 1.0, frozenset(), 0)

    async def sample(cache_tokens):
        monkeypatch.setattr("headway.rollout.engines.builtin.tokens_that_fit", lambda *_: cache_tokens)
        engine = BuiltinEngine.load(
            tiny_model(), Model(name="m", gpuKernels=False, precision="float32"), Tenants(1, True)
        )
        working, answers = asyncio.create_task(engine.run()), await engine.generate(request)
        working.cancel()
        return [answer.ids for answer in answers], engine.progress

    (whole, steps), (in_parts, more_steps) = asyncio.run(sample(4096)), asyncio.run(sample(128))
    assert whole == in_parts
    assert len(set(map(tuple, whole))) == 5
    assert more_steps > 2 * steps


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
