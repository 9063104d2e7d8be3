"""The weighted policy gradient, as a mean over the batch's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

from headway.trainer.algorithms.parts import LOSSES, Loss, Tokens

if TYPE_CHECKING:
    from torch import Tensor


def policy_gradient(tokens: Tokens) -> Tensor:
    # Worth 1, with the gradient of the logprob: the loss then reads as the objective, -advantage * ratio.
    one_K = (tokens.logprobs_K - tokens.logprobs_K.detach()).exp()
    return -(tokens.weights_K * tokens.advantages_K * one_K).sum() / tokens.batch_tokens


LOSSES.register("policy_gradient")(Loss(policy_gradient, needs_advantage=True))
