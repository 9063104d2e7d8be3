"""How a draw can be settled."""

from enum import StrEnum


class Outcome(StrEnum):
    TRAINED = "trained"
    PROMPT_TOO_LONG = "prompt_too_long"
    PROMPT_UNUSABLE = "prompt_unusable"
    EMPTY_ANSWER = "empty_answer"
    GROUP_TOO_LARGE = "group_too_large"
    NO_REWARD = "no_reward"
    REWARD_ERROR = "reward_error"

    @property
    def blames_the_row(self) -> bool:
        """Whether every draw of the same row would end the same way."""
        return self in (Outcome.PROMPT_TOO_LONG, Outcome.PROMPT_UNUSABLE)


class DrawFailedError(Exception):
    """This draw cannot be trained on. The run goes on without it."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome
