"""The controller's Prometheus metrics."""

from prometheus_client import Counter, Gauge

from headway.controller.incarnation import Incarnation
from headway.controller.ledger import Stage
from headway.episodes.staleness import staleness, staleness_parts
from headway.runtime.timing import TimeSpent
from headway.wire.control_pb2 import StepReport

TIME = TimeSpent("controller", "Time spent to lease draws, accept scored ones and compose batches")
STEP = Gauge("headway_step", "Finished steps")
ASYNC_RATIO = Gauge("headway_async_ratio", "The share of the version gap that generation may use")
STALENESS = Gauge("headway_staleness", "The last measured staleness")
STALENESS_PARTS = Gauge("headway_staleness_part", "The three terms that it is the sum of", ["part"])
STALENESS_TARGET = Gauge("headway_staleness_target", "The staleness that the controller steers towards")
VERSION_GAP_LIMIT = Gauge("headway_version_gap_limit", "The largest version gap that is allowed")
OPEN_DRAWS = Gauge("headway_open_draws", "Draws that are not yet in a batch", ["stage"])
STREAM_ENTRIES = Gauge("headway_stream_entries", "Refs waiting on a stream", ["stream"])
LEASES = Counter("headway_leases", "Leases granted, repeated ones included")
JOINS = Counter("headway_joins", "Joins by a trainer")
BENCHED = Gauge("headway_benched_replicas", "Rollout replicas that get no leases until they are healthy")


def show_state(now: Incarnation) -> None:
    STEP.set(now.version)
    ASYNC_RATIO.set(now.ratio)
    STALENESS_TARGET.set(now.spec.adaptive_async.target_staleness)
    VERSION_GAP_LIMIT.set(now.spec.adaptive_async.max_version_gap)
    BENCHED.set(sum(replica.is_benched for replica in now.replicas.values()))
    for stage in Stage:
        OPEN_DRAWS.labels(stage.name.lower()).set(len(now.ledger.at(stage)))


def show_drift(report: StepReport) -> None:
    if report.HasField("drift"):
        STALENESS.set(staleness(report.drift))
        for part, value in staleness_parts(report.drift).items():
            STALENESS_PARTS.labels(part).set(value)
