"""A torch profiler trace of one step, for Perfetto or chrome://tracing."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile

from headway.errors import ExplainedError
from headway.runtime.storage.store import Store

log = logging.getLogger(__name__)


@contextmanager
def tracing(store: Store, step: int) -> Iterator[None]:
    with profile(record_shapes=True) as profiler:
        yield
    try:
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/step-{step:06}.json.gz")
            store.upload(Path(folder), "traces")
    except (OSError, ExplainedError) as error:  # The step is made, and is worth more than its trace.
        log.warning("cannot write the trace of step %d: %s", step, error)
