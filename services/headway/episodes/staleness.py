"""One number, from 0 to 1, for how far the trainer has moved from the weights that sampled a batch."""

from headway.wire.control_pb2 import Drift


def staleness_parts(drift: Drift) -> dict[str, float]:
    return {
        "kl": 0.4 * min(1, drift.kl / 0.1),
        "ratio_variance": 0.3 * min(1, drift.ratio_variance / 2),
        "version_gap": 0.3 * min(1, drift.mean_gap / 5),
    }


def staleness(drift: Drift) -> float:
    return sum(staleness_parts(drift).values())
