"""How far generation may run ahead of training."""

import math

from headway.spec.models import Spec


def free_places(spec: Spec, ratio: float, untrained: int, version: int, replica_version: int) -> int:
    """How many new draws a replica may be given.

    `untrained` counts the leased draws that no finished step has trained on, and `version` the finished steps.
    For a replica that lags, the steps whose weights it lacks count as untrained too: its tokens will be that old.
    """
    batch = spec.algorithm.prompts_per_step
    # Rounded first, so that a product such as 10 * 1.1 is not taken for a little over 11.
    limit = math.ceil(round(batch * (1 + ratio * spec.adaptive_async.max_version_gap), 9))
    within_the_bound = limit - untrained - batch * (version - replica_version)
    still_needed = batch * (spec.steps - version) - untrained
    return max(0, min(within_the_bound, still_needed))
