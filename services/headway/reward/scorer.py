"""Scoring a group in a child process."""

import logging
import math
from collections.abc import Iterable

from headway.episodes.group import Group
from headway.episodes.outcome import DrawFailedError, Outcome
from headway.errors import BadInputError
from headway.runtime.redaction import redact
from headway.runtime.user_code import UserCode, UserCodeError
from headway.spec.models import Reward
from headway.tasks.data import prompt_of

log = logging.getLogger(__name__)


class Scorer:
    def __init__(self, settings: Reward, columns: Iterable[str] | None = None, quiet: bool = False) -> None:
        """Given the data's `columns`, starting also checks that no function needs another."""
        functions = [function.model_dump() for function in settings.functions]
        setup = {"functions": functions, "columns": None if columns is None else list(columns)}
        self._child = UserCode("headway.reward.functions", setup, quiet)
        self._timeout = settings.timeout_seconds

    async def start(self) -> None:
        try:
            await self._child.start()
        except UserCodeError as error:
            raise BadInputError(f"while loading, a reward file {error}") from None

    def close(self) -> None:
        self._child.close()

    async def score(self, group: Group) -> tuple[list[float], str]:
        """A reward for each episode, where NaN leaves it out; and what went wrong, if a function failed."""
        prompt, count = prompt_of(group.row), len(group.episodes)
        arguments = {column: [value] * count for column, value in group.row.items() if column != "prompt"} | {
            "prompts": [prompt] * count,
            "completions": [
                episode.transcript if isinstance(prompt, list) else episode.transcript[-1]["content"]
                for episode in group.episodes
            ],
            "completion_ids": [group.sampled_ids(episode).tobytes() for episode in group.episodes],
        }
        try:
            reply = await self._child.call(arguments, self._timeout)
        except UserCodeError as error:
            raise DrawFailedError(Outcome.REWARD_ERROR, f"a reward function {error}") from None
        # A traceback may quote a key, or text that cannot be sent.
        cause = redact(reply["error"]).encode(errors="replace").decode() if reply["error"] else ""
        if all(reward is None for reward in reply["rewards"]):
            if cause:
                raise DrawFailedError(Outcome.REWARD_ERROR, cause)
            raise DrawFailedError(Outcome.NO_REWARD, "every reward function returned None for every answer")
        if cause:
            log.warning("some answers are left out: %s", cause)
        return [math.nan if reward is None else reward for reward in reply["rewards"]], cause
