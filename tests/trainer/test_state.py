import asyncio
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from headway.errors import BadInputError
from headway.policy.memory import Tenants
from headway.rollout.engines.interface import Answer
from headway.trainer import saver
from headway.trainer.checkpoints import Position
from headway.trainer.loop import TrainingLoop
from headway.trainer.saver import SaveFailedError, Saver
from headway.trainer.state import TrainerState
from tests.support import tiny
from tests.support.reference import plain_logprobs, plain_model, scored_group
from tests.support.specs import make_service
from tests.support.stored import claimed

ALONE = Tenants(0, True)
SETTINGS = {"model": {"name": "m", "precision": "float32"}, "algorithm": {"learningRate": 1e-3}}


def start(folder, base, **settings):
    service = make_service(folder, **SETTINGS | settings)
    state = TrainerState(service.spec, claimed(folder), base, ALONE)
    return state, Saver(service, state)


def weights_of(state):
    return {name: weight.detach().cpu().clone() for name, weight in state.learner.policy.named_weights().items()}


def train(state, base, steps, learn=None):
    model, prompt = plain_model(base), [5, 6, 7]
    for step in steps:
        answers = [
            Answer(ids, plain_logprobs(model, prompt, ids).tolist(), [0, 0]) for ids in ([9, step + 10], [8, 8 + step])
        ]
        (learn or state.learner.step)([scored_group(prompt, answers, [1, 0])], step)
        state.position = Position(step + 1, json.dumps({"next_draw": step}))


def test_a_resumed_trainer_ends_with_the_weights_of_one_that_never_stopped(tmp_path, tiny_model):
    (unbroken, _), (first, saving) = (start(tmp_path / name, tiny_model()) for name in ("a", "b"))
    train(unbroken, tiny_model(), range(4))
    train(first, tiny_model(), range(2))
    asyncio.run(saving.save())
    second, _ = start(tmp_path / "b", tiny_model())
    assert second.position == first.position
    train(second, tiny_model(), range(2, 4))
    ends = [state.learner.policy.named_weights() for state in (second, unbroken)]
    torch.testing.assert_close(*ends, atol=1e-6, rtol=0)


def test_a_saved_model_keeps_its_tokenizer_and_odd_generation_settings(tmp_path):
    base = tiny.write_model(tmp_path / "base", "gpt2")
    settings = '{"do_sample": false, "temperature": 0.5, "eos_token_id": [1, 2]}'
    (base / "generation_config.json").write_text(settings)
    state, saving = start(tmp_path / "run", base)
    train(state, base, range(1))
    asyncio.run(saving.save())
    state.storage.publish_model()

    saved = tmp_path / "run" / "model"
    assert (saved / "generation_config.json").read_text() == settings
    assert AutoTokenizer.from_pretrained(saved).chat_template == tiny.TEMPLATE
    assert "headway" not in (saved / "config.json").read_text()
    torch.testing.assert_close(dict(plain_model(saved).named_parameters()), weights_of(state), atol=0, rtol=0)


def test_a_save_holds_up_neither_its_caller_nor_the_next_update_once_the_tensors_are_read(tmp_path, tiny_model):
    state, saving = start(tmp_path, tiny_model(), checkpoint={"everySteps": 1})
    train(state, tiny_model(), [0])
    saved, commit, storage_is_back = weights_of(state), state.storage.commit, threading.Event()
    state.storage.commit = lambda *arguments: storage_is_back.wait(60) and commit(*arguments)

    async def scenario():
        await saving.save_if_due()
        saving.wait_for_the_tensors(lambda: None)
        train(state, tiny_model(), [1])
        second = asyncio.create_task(saving.save())
        await asyncio.sleep(0.2)
        assert state.storage.head.step == 0 and not second.done()
        storage_is_back.set()
        await second

    asyncio.run(scenario())
    first, _ = state.storage.head.checkpoints
    torch.testing.assert_close(dict(plain_model(tmp_path / first / "model").named_parameters()), saved, atol=0, rtol=0)


def test_a_save_falls_due_by_minutes_too(tmp_path, tiny_model, monkeypatch):
    state, saving = start(tmp_path, tiny_model(), checkpoint={"everySteps": 1000})
    now, begun = saver.time.monotonic(), []
    saving._write = lambda position, _: begun.append(position.step)
    for step, minutes in enumerate([14, 16, 30, 32], 1):
        monkeypatch.setattr(saver, "time", type("Clock", (), {"monotonic": lambda at=now + 60 * minutes: at}))
        state.position = Position(step, "{}")
        asyncio.run(saving.save_if_due())
    asyncio.run(saving.save())
    assert begun == [2, 4]


def test_nothing_is_committed_after_a_failed_save_whose_log_lines_it_would_lack(tmp_path, tiny_model):
    state, saving = start(tmp_path, tiny_model())
    (tmp_path / "checkpoints").write_text("in the way")
    for step in range(2):
        train(state, tiny_model(), [step])
        with pytest.raises(SaveFailedError, match="checkpoint of step 1"):
            asyncio.run(saving.save())
        (tmp_path / "checkpoints").unlink(missing_ok=True)
    assert state.storage.head.step == 0


@pytest.mark.parametrize(("place", "step"), [("", 2), ("checkpoints/step-000001-owner-1", 1), ("model/", 1)])
def test_a_new_run_starts_from_a_run_folder_or_a_checkpoint(tmp_path, tiny_model, place, step):
    old, saving = start(tmp_path / "old", tiny_model(), checkpoint={"keep": 1, "keepModels": True})
    after = {}
    for done in (1, 2):
        train(old, tiny_model(), [done - 1])
        asyncio.run(saving.save())
        after[done] = weights_of(old)
        if done == 1:
            old.storage.publish_model()
    new, _ = start(tmp_path / "new", tiny_model(), startFrom=f"{tmp_path}/old/{place}")
    torch.testing.assert_close(weights_of(new), after[step], atol=0, rtol=0)
    assert new.position == Position() and not new.learner.optimizer.state


@pytest.mark.parametrize("shape", [{"intermediate_size": 16}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_weights_of_another_model_are_no_start(tmp_path, tiny_model, shape):
    tiny.write_model(tmp_path / "other" / "model", **shape)
    with pytest.raises(BadInputError, match=r"do not fit|lacks"):
        start(tmp_path / "new", tiny_model(), startFrom=str(tmp_path / "other"))


@pytest.mark.parametrize("file", ["model/model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_checkpoint_with_no_checksums_is_skipped_if_it_cannot_be_loaded(tmp_path, file):
    fixtures = Path(__file__).parents[1] / "fixtures"
    folder = shutil.copytree(fixtures / "format-1", tmp_path / "run")
    os.truncate(folder / "checkpoints/step-000004-owner-1" / file, 100)
    assert start(folder, fixtures / "model")[0].position.step == 2


def test_an_update_waits_until_the_checkpoint_has_the_weights_from_before_it(tmp_path, tiny_model, monkeypatch):
    service = make_service(tmp_path, **SETTINGS, checkpoint={"everySteps": 1})
    state, saving = start(tmp_path, tiny_model(), checkpoint={"everySteps": 1})
    train(state, tiny_model(), [0])
    saved, write = weights_of(state), saver.write_checkpoint
    monkeypatch.setattr(saver, "write_checkpoint", lambda *arguments: time.sleep(1) or write(*arguments))
    service.redis_url = f"unix://{tmp_path}/unused"
    loop = TrainingLoop(service, state, saving, None, None)
    asyncio.run(saving.save_if_due())
    train(state, tiny_model(), [1], lambda groups, _: loop._step(groups))
    asyncio.run(saving.save())
    first, second = (
        dict(plain_model(tmp_path / each / "model").named_parameters()) for each in state.storage.head.checkpoints
    )
    torch.testing.assert_close(first, saved, atol=0, rtol=0)
    assert not all(torch.equal(first[name], second[name]) for name in first)
