"""The controller's Prometheus metrics."""

from prometheus_client import Counter, Gauge

from headway.runtime.timing import TimeSpent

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
