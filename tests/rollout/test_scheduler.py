import numpy as np
import pytest
import torch

from headway.errors import RunFailedError
from headway.rollout.engines import scheduler as scheduling
from tests.support import tiny
from tests.support.reference import (
    MANY_ENDS,
    assert_matches_plain,
    finish,
    job_for,
    plain_model,
    policy_of,
    random_ids,
    scheduler_for,
)


def perturbed(policy, seed):
    generator = torch.Generator().manual_seed(seed)
    weights = policy.named_weights().items()
    return {name: each.detach().cpu() + 0.05 * torch.randn(each.shape, generator=generator) for name, each in weights}


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_logprobs_match_plain_transformers_as_jobs_come_and_go(tiny_model, kind):
    policy = policy_of(tiny_model(kind))
    assert policy.is_fast == (kind in tiny.FAST)
    scheduler = scheduler_for(policy)
    jobs = [
        job_for(random_ids(70, 0), answers=3, max_tokens=40),
        job_for(random_ids(1, 1), answers=5, max_tokens=30, temperature=0.6, ends=MANY_ENDS),
        job_for(random_ids(64, 2), answers=1, max_tokens=3),
        job_for(random_ids(130, 3), answers=4, max_tokens=40, ends=MANY_ENDS, seed=1),
        job_for(random_ids(9, 4), answers=2, max_tokens=1),
    ]
    for job in jobs:
        scheduler.add(job)
        scheduler.step()
        scheduler.step()
    finish(scheduler)
    assert len({len(answer.ids) for answer in jobs[1].answers}) > 1
    model = plain_model(tiny_model(kind))
    for job in jobs:
        assert_matches_plain(model, job)


def test_a_prompt_is_computed_once_and_nothing_is_padded(tiny_model):
    policy, seen = policy_of(tiny_model()), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    jobs = [job_for(random_ids(length, length), answers=8, ends=MANY_ENDS) for length in (50, 7)]
    finish(scheduler_for(policy), *jobs)
    assert sum(seen) == 57 + sum(len(answer.ids) - 1 for job in jobs for answer in job.answers)


def test_answers_depend_on_the_seed_and_not_on_the_batch(tiny_model):
    scheduler = scheduler_for(policy_of(tiny_model()))
    alone, in_company, reseeded = (job_for(random_ids(9, 0), ends=MANY_ENDS, seed=seed) for seed in (5, 5, 6))
    finish(scheduler, alone)
    finish(scheduler, reseeded, in_company)
    ids = [[answer.ids for answer in job.answers] for job in (alone, in_company, reseeded)]
    assert ids[0] == ids[1] != ids[2]
    assert len(set(map(tuple, ids[0]))) == 4


def test_each_of_several_end_tokens_finishes_an_answer(tiny_model):
    """Pitfall 5."""
    job = job_for(random_ids(5, 0), answers=64, max_tokens=10, ends=MANY_ENDS)
    finish(scheduler_for(policy_of(tiny_model())), job)
    assert len({answer.ids[-1] for answer in job.answers if answer.finished}) > 5
    for answer in job.answers:
        assert not MANY_ENDS.intersection(answer.ids[:-1])
        assert answer.finished == (answer.ids[-1] in MANY_ENDS)
        assert answer.finished or len(answer.ids) == 10


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_a_prompt_after_an_update_reuses_nothing_from_before_it(tiny_model, kind):
    """Pitfall 9. The first job is still in flight, with the same prompt in its cache."""
    used, fresh = (scheduler_for(policy := policy_of(tiny_model(kind))) for _ in range(2))
    first, again, expected = (job_for(random_ids(80, 0)) for _ in range(3))
    used.add(first)
    used.step()
    weights = perturbed(policy, 0)
    for scheduler, job in ((used, again), (fresh, expected)):
        scheduler.set_weights(weights, 1)
        finish(scheduler, job)
    for answer, other in zip(again.answers, expected.answers, strict=True):
        assert answer.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    assert first.answers[0].logprobs[0] != pytest.approx(again.answers[0].logprobs[0], abs=1e-3)


def test_an_update_in_flight_marks_each_token_and_keeps_the_limit(tiny_model):
    """Pitfalls 10 and 11. The new weights have a head of zeros, so a token's logprob tells which weights made it."""
    policy = policy_of(tiny_model("qwen2"))
    scheduler, job = scheduler_for(policy), job_for(random_ids(6, 0), answers=8, max_tokens=16)
    scheduler.add(job)
    for _ in range(10):
        scheduler.step()
    scheduler.set_weights(policy.named_weights() | {"lm_head.weight": torch.zeros_like(policy.head.weight)}, 1)
    finish(scheduler)
    for answer in job.answers:
        assert answer.versions == [0] * 10 + [1] * 6
        assert np.isclose(answer.logprobs, -np.log(tiny.VOCABULARY), atol=1e-5).tolist() == [False] * 10 + [True] * 6


def test_jobs_wait_when_the_cache_is_full_and_a_cancelled_one_makes_room(tiny_model):
    scheduler = scheduler_for(policy_of(tiny_model()), cache_tokens=250)
    jobs = [job_for(random_ids(20, seed)) for seed in range(3)]
    for job in jobs:
        scheduler.add(job)
    for _ in range(3):
        scheduler.step()
    assert [len(job.answers[0].ids) for job in jobs] == [3, 0, 0]
    scheduler.cancel(jobs[0])
    finish(scheduler)
    assert [len(job.answers[0].ids) for job in jobs] == [3, 12, 12]
    assert_matches_plain(plain_model(tiny_model()), jobs[2])


def test_weights_that_are_not_finite_fail_the_run(tiny_model):
    policy = policy_of(tiny_model())
    scheduler = scheduler_for(policy)
    scheduler.set_weights({name: each * torch.nan for name, each in policy.named_weights().items()}, 3)
    with pytest.raises(RunFailedError, match="not finite at version 3"):
        finish(scheduler, job_for([5]))


@pytest.mark.parametrize("kind", ["llama", "granite", "qwen3_5_text"])
def test_a_job_that_gives_way_is_computed_again_and_samples_the_same(tiny_model, monkeypatch, kind):
    monkeypatch.setattr(scheduling, "_TOKENS_AHEAD", 1)
    found, gave_way = [], []
    for cache_tokens in (4096, 270):
        scheduler = scheduler_for(policy_of(tiny_model(kind)), cache_tokens)
        jobs = [job_for(random_ids(20, seed), answers=2, max_tokens=70, seed=seed) for seed in range(2)]
        for job in jobs:
            scheduler.add(job)
        while not jobs[0].answers[0].ids[69:]:
            scheduler.step()
        gave_way.append(0 < len(jobs[1].answers[0].ids) < 70)
        finish(scheduler)
        found.append([answer.ids for job in jobs for answer in job.answers])
    assert gave_way == [False, True]
    assert found[0] == found[1]
    assert_matches_plain(plain_model(tiny_model(kind)), jobs[1])
