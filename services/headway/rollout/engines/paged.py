"""The fast decoder: one forward pass for all jobs, and each prompt's cache held once for its whole group.

Letters name dimensions: T tokens, S sequences, E the hidden size, Q query heads, H key heads, D a head's size.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from headway.policy.module import Policy
from headway.policy.tree import Indices, Tree
from headway.policy.tree_attention import tree_attention
from headway.rollout.engines.interface import Answer
from headway.rollout.engines.job import Job
from headway.rollout.engines.pages import Chain, Pool

Team = tuple[Chain, Sequence[Chain]]
"""A prompt, and the answers that read it."""


class Step(Protocol):
    """A way to make a decode step, with the pools that it reads."""

    @property
    def prompts(self) -> Pool: ...

    @property
    def answers(self) -> Pool: ...

    def hidden_states(self, ids_S: Tensor, teams: Sequence[Team]) -> Tensor:
        """Each answer's chain already ends in the empty slot for its token."""


class PagedDecoder:
    def __init__(self, policy: Policy, step: Step) -> None:
        self._policy = policy
        self._step = step
        self._prompts: dict[Job, Chain] = {}
        self._answers: dict[Answer, Chain] = {}

    def cached_tokens(self, prompt: int, answers: int, length: int) -> int:
        return self._step.prompts.room_for(prompt) + answers * self._step.answers.room_for(length)

    def prefill(self, jobs: Sequence[Job]) -> Tensor:
        prompts = {job: np.array(job.request.prompt) for job in jobs}
        rows = [(job, answer) for job in jobs for answer in job.live]
        tree = Tree.of([np.append(prompts[job], answer.ids) for job, answer in rows])
        of_prompts, of_answers = {}, {}
        for (job, answer), places in zip(rows, tree.places, strict=True):
            prompt = self._prompts.setdefault(job, Chain(start=0))
            self._answers[answer] = Chain(start=len(prompts[job]))
            of_prompts[prompt], of_answers[self._answers[answer]] = np.split(places, [len(prompts[job])])
        writes = [self._place(self._step.prompts, of_prompts), self._place(self._step.answers, of_answers)]
        within_tree = tree_attention(tree, self._policy.hardware)

        def attention(
            layer: int, query_TQD: Tensor, key_THD: Tensor, value_THD: Tensor, scale: float, window: int | None
        ) -> Tensor:
            for pool, slots, places in writes:
                if len(slots):
                    pool.write(layer, slots, key_THD[places], value_THD[places])
            return within_tree(layer, query_TQD, key_THD, value_THD, scale, window)

        upload = self._policy.hardware.upload
        hidden_TE = self._policy.hidden_states(upload(tree.ids_T), upload(tree.positions_T), attention)
        return self._policy.head.forward(hidden_TE[upload(np.array([places[-1] for places in tree.places]))])

    def decode(self, jobs: Sequence[Job], ids_S: Tensor) -> Tensor:
        teams = [(self._prompts[job], [self._answers[answer] for answer in job.live]) for job in jobs]
        for _, answers in teams:
            for chain in answers:
                self._step.answers.extend(chain, 1)
        return self._policy.head.forward(self._step.hidden_states(ids_S, teams))

    def keep_only(self, jobs: Sequence[Job]) -> None:
        ended = self._answers.keys() - [answer for job in jobs for answer in job.live]
        self._step.answers.free([self._answers.pop(answer) for answer in ended])
        self._step.prompts.free([self._prompts.pop(job) for job in self._prompts.keys() - jobs])

    def _place(self, pool: Pool, places: dict[Chain, Indices]) -> tuple[Pool, Tensor, Tensor]:
        """Make room in each chain for the tokens at these places of the tree. Return their slots and places."""
        for chain, each in places.items():
            pool.extend(chain, len(each))
        slots = np.concatenate([pool.slots(chain) for chain in places])
        return (
            pool,
            self._policy.hardware.upload(slots),
            self._policy.hardware.upload(np.concatenate([*places.values()])),
        )
