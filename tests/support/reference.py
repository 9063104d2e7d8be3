"""The slow, obvious way, in plain transformers, and ways to drive the fast one."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from headway.episodes.group import Episode, Group, Segment
from headway.policy.hardware import Hardware
from headway.policy.loading import load_policy
from headway.rollout.engines.interface import Request
from headway.rollout.engines.job import Job
from headway.rollout.engines.scheduler import Scheduler
from headway.trainer.learner import Learner
from headway.trainer.packing import PackSize
from headway.trainer.samples import ScoredGroup
from tests.support.tiny import VOCABULARY

# A tenth of the vocabulary, so that answers end at many different lengths.
MANY_ENDS = frozenset(range(3, 28))


def policy_of(folder, precision="float32"):
    """On the GPU where there is one, with torch's own kernels. tests/support/kernels.py has the other path."""
    return load_policy(folder, Hardware.detect(precision, gpu_kernels=False), torch.float32)


def scheduler_for(policy, cache_tokens=4096):
    return Scheduler(policy, cache_tokens)


def learner_for(policy, spec, pack_size=None):
    return Learner(policy, spec, pack_size or PackSize.derive(policy, 1 << 30))


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_logprobs(model, prompt, answer, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[torch.arange(len(answer)), torch.tensor(list(answer))]


def assert_matches_plain(model, job):
    for answer in job.answers:
        with torch.no_grad():
            expected = plain_logprobs(model, job.request.prompt, answer.ids, job.request.temperature)
        torch.testing.assert_close(torch.tensor(answer.logprobs), expected, atol=2e-4, rtol=0)


def random_ids(length, seed):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()


def job_for(prompt, answers=4, max_tokens=12, temperature=1.0, ends=frozenset(), seed=0):
    return Job(Request(prompt, answers, max_tokens, temperature, ends, seed))


def finish(scheduler, *jobs):
    for job in jobs:
        scheduler.add(job)
    while scheduler.has_work:
        scheduler.step()


def scored_group(prompt, answers, rewards):
    """`answers` have ids, logprobs and versions, as an engine's do."""
    segments = [Segment.given(prompt), *(Segment.sampled(0, a.ids, a.logprobs, a.versions) for a in answers)]
    episodes = [Episode(leaf, answer.finished, []) for leaf, answer in enumerate(answers, 1)]
    return ScoredGroup(Group(segments, episodes, {}), np.array(rewards, float))
