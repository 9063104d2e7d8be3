"""Algorithms, as presets of registered parts. To add a part, write a module here and import it below.

Nothing in this package imports torch when it is loaded, so that `headway validate` can look names up.
"""

from headway.trainer.algorithms import grpo, masked, policy_gradient
from headway.trainer.algorithms.parts import Algorithm, build_algorithm

__all__ = ["Algorithm", "build_algorithm", "grpo", "masked", "policy_gradient"]
