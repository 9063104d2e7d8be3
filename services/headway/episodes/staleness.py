"""One number, from 0 to 1, for how far the trainer has moved from the weights that sampled a batch."""

from headway.wire.control_pb2 import Drift


def staleness(drift: Drift) -> float:
    return 0.4 * min(1, drift.kl / 0.1) + 0.3 * min(1, drift.ratio_variance / 2) + 0.3 * min(1, drift.mean_gap / 5)
