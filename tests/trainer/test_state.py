import json

import torch
from transformers import AutoTokenizer

from headway.policy.memory import Tenants
from headway.rollout.engines.interface import Answer
from headway.trainer.checkpoints import Position
from headway.trainer.state import TrainerState
from tests.support import tiny
from tests.support.reference import plain_logprobs, plain_model, scored_group
from tests.support.specs import make_spec

ALONE = Tenants(0, True)
SPEC = make_spec(model={"name": "m", "precision": "float32"}, algorithm={"learningRate": 1e-3})


def train(state, base, steps):
    model, prompt = plain_model(base), [5, 6, 7]
    for step in steps:
        answers = [
            Answer(ids, plain_logprobs(model, prompt, ids).tolist(), [0, 0]) for ids in ([9, step + 10], [8, 8 + step])
        ]
        state.learner.step([scored_group(prompt, answers, [1, 0])], step)
        state.position = Position(step + 1, json.dumps({"next_draw": step}))


def test_a_resumed_trainer_ends_with_the_weights_of_one_that_never_stopped(tmp_path, tiny_model):
    unbroken, first = (TrainerState(SPEC, tmp_path / name, tiny_model(), ALONE) for name in ("a", "b"))
    train(unbroken, tiny_model(), range(4))
    train(first, tiny_model(), range(2))
    first.save()
    second = TrainerState(SPEC, tmp_path / "b", tiny_model(), ALONE)
    assert second.position == first.position
    train(second, tiny_model(), range(2, 4))
    ends = [state.learner.policy.named_weights() for state in (second, unbroken)]
    torch.testing.assert_close(*ends, atol=1e-6, rtol=0)


def test_a_saved_model_keeps_its_tokenizer_and_odd_generation_settings(tmp_path):
    base = tiny.write_model(tmp_path / "base", "gpt2")
    settings = '{"do_sample": false, "temperature": 0.5, "eos_token_id": [1, 2]}'
    (base / "generation_config.json").write_text(settings)
    state = TrainerState(SPEC, tmp_path / "run", base, ALONE)
    train(state, base, range(1))
    state.save()
    state.storage.publish_model()

    saved = tmp_path / "run" / "model"
    assert (saved / "generation_config.json").read_text() == settings
    assert AutoTokenizer.from_pretrained(saved).chat_template == tiny.TEMPLATE
    assert "headway" not in (saved / "config.json").read_text()
    trained = {name: weight.cpu() for name, weight in state.learner.policy.named_weights().items()}
    torch.testing.assert_close(dict(plain_model(saved).named_parameters()), trained, atol=0, rtol=0)
