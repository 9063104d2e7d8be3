"""The engine's GPU path. See tests/support/kernels.py for what stands in where there is no GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headway.errors import RunFailedError
from headway.rollout.engines import decoders
from headway.rollout.engines.sampling import Sampled
from tests.support import tiny
from tests.support.kernels import ON_GPU, kernel_hardware, kernel_policy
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


@pytest.fixture(autouse=True)
def few_small_graphs(monkeypatch):
    from headway.rollout.engines import graph_step, paged_kernel

    monkeypatch.setattr("headway.rollout.engines.scheduler._STEPS_BETWEEN_PREFILLS", 2)
    if not ON_GPU:
        monkeypatch.setattr(graph_step, "capture", list)
        monkeypatch.setattr(graph_step, "_SIZES", (1, 3))
        monkeypatch.setattr(paged_kernel, "_PROGRAMS_THAT_FILL_A_GPU", 4)
        monkeypatch.setitem(decoders.MOST_ROWS, "cpu", 6)


@pytest.mark.parametrize(("heads", "size", "window"), [((6, 1), 24, None), ((2, 2), 128, 37)])
def test_paged_attention_matches_the_formula_and_reads_no_slot_but_its_own(monkeypatch, heads, size, window):
    from headway.rollout.engines import paged_kernel

    monkeypatch.setattr(paged_kernel, "_PROGRAMS_THAT_FILL_A_GPU", 24)
    torch.manual_seed(0)
    device, page, team = kernel_hardware().device, 16, paged_kernel.team_size(heads[0] // heads[1])
    cache = torch.full((2, 40, heads[1], page, size), torch.nan, device=device)
    free, pages, rows, contexts = torch.randperm(40).tolist(), [], [], []

    def chain(length):
        first, stored = len(pages), torch.randn(2, length, heads[1], size, device=device)
        pages.extend(free.pop() for _ in range(0, length, page))
        slots = [pages[first + token // page] * page + token % page for token in range(length)]
        paged_kernel.write_pages(cache, torch.tensor(slots, device=device), *stored)
        return first, stored

    for prompt, answers, length in ((70, 11, 2), (1, 2, 50)):
        prompt_page, of_prompt = chain(prompt)
        for index in range(answers):
            own_page, own = chain(length)
            readers = 0 if index % team else min(team, answers - index)
            rows.append((readers, prompt_page, prompt, prompt + length - 1, 1, own_page, length, length - 1))
            contexts.append(torch.cat([of_prompt, own], 1)[:, -(window or 1000) :])
    plan, query = (
        torch.tensor(rows, device=device).T.contiguous(),
        torch.randn(len(rows), heads[0], size, device=device),
    )
    reads = (paged_kernel.Reads(*each) for each in plan.split(4))
    found = paged_kernel.paged_attention(query, cache, torch.tensor(pages, device=device), *reads, 0.2, window)
    for row, context in enumerate(contexts):
        key, value = context.repeat_interleave(heads[0] // heads[1], 2)
        weights = (torch.einsum("qd,tqd->qt", query[row], key) * 0.2).softmax(-1)
        torch.testing.assert_close(found[row], torch.einsum("qt,tqd->qd", weights, value), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", tiny.FAST)
def test_logprobs_match_plain_transformers_as_jobs_come_and_go(tiny_model, kind):
    scheduler = scheduler_for(kernel_policy(tiny_model(kind)))
    jobs = [
        job_for(random_ids(66, 0), answers=2, max_tokens=5, temperature=0.6),
        job_for(random_ids(1, 1), answers=3, max_tokens=2),
    ]
    for job in jobs:
        scheduler.add(job)
        scheduler.step()
        scheduler.step()
    finish(scheduler)
    for job in jobs:
        assert {len(answer.ids) for answer in job.answers} == {job.request.max_tokens}
        assert_matches_plain(plain_model(tiny_model(kind)), job)


def test_running_a_step_ahead_changes_no_token_and_no_version(tiny_model):
    """With an update, a cancelled job, and a cache so small that a job gives way while its token is unread."""
    from headway.rollout.engines import graph_step, scheduler

    def sample(policy, cache_tokens):
        engine, prefills = scheduler_for(policy, cache_tokens), []
        prefill = engine._decoder.prefill
        engine._decoder.prefill = lambda jobs: prefills.extend(jobs) or prefill(jobs)
        jobs = [job_for(random_ids(5, n), 2, 19, ends=ends, seed=n) for n, ends in enumerate([{1}, {1}, MANY_ENDS])]
        for job in (cancelled := job_for([9], 1), *jobs):
            engine.add(job)
        engine.step()
        engine.cancel(cancelled)
        while jobs[0].length < 2:
            engine.step()
        engine.set_weights(policy.named_weights(), 1)
        finish(engine)
        return jobs, prefills

    expected, _ = sample(policy_of(tiny_model()), 4096)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph_step, "tokens_in_a_tile", lambda *_: 16)
        patch.setattr(scheduler, "_TOKENS_AHEAD", 1)
        jobs, prefills = sample(kernel_policy(tiny_model()), 8 * 16)
    assert prefills.count(jobs[1]) == 2
    assert all(answer.finished for answer in jobs[2].answers)
    for job, other in zip(jobs, expected, strict=True):
        assert [each.ids for each in job.answers] == [each.ids for each in other.answers]
        assert_matches_plain(plain_model(tiny_model()), job)
    assert jobs[0].answers[0].versions == expected[0].answers[0].versions == [0, 0] + [1] * 17


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "gpt2"])
def test_a_step_is_launched_before_the_last_is_read_and_asks_the_device_for_nothing(tiny_model, monkeypatch, kind):
    scheduler, events = scheduler_for(kernel_policy(tiny_model(kind))), []
    launch, read = Sampled.__init__, Sampled.read
    monkeypatch.setattr(Sampled, "__init__", lambda *given: events.append("launch") or launch(*given))
    monkeypatch.setattr(Sampled, "read", lambda self: events.append("read") or read(self))

    class Waits(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
                indices = arguments[1] if operation is torch.ops.aten.index.Tensor else None
                if not indices or any(each is not None and each.dtype == torch.bool for each in indices):
                    events.append(operation)
            return operation(*arguments, **(keywords or {}))

    with Waits():
        finish(scheduler, job_for([5, 6], answers=1, max_tokens=3))
    assert events == ["launch", "launch", "read", "launch", "read", "read"]


def test_an_episode_that_outgrows_the_whole_cache_says_so(tiny_model):
    with pytest.raises(RunFailedError, match="one episode of 65 tokens does not fit"):
        finish(scheduler_for(kernel_policy(tiny_model()), 64), job_for(random_ids(64, 0), answers=1))
