"""What a trainer owes to the one before it. Kubernetes starts another whenever one exits, or is only told to."""

from headway.errors import BadInputError, RunFailedError
from headway.runtime.service import Service
from headway.runtime.storage.run import RunStorage
from headway.runtime.storage.store import StorageError
from headway.tasks.identity import check_same_run
from headway.trainer.reporting import report_checkpoint, report_figures


def wait_for_turn(service: Service) -> RunStorage:
    """The run's storage, once no other trainer is at work on it."""
    try:
        storage = RunStorage(service.output, service.workspace)
        storage.store.check_usable()
        # Not before it has answered once, so that a mistyped endpoint shows soon.
        storage.store.patience_seconds = service.spec.stall_seconds
        storage.wait_until_free(service.run_id)
        check_same_run(storage, service.spec, None, "change `storage`")
    except StorageError as error:
        raise BadInputError(f"cannot use {service.output} as run storage: {error}") from None
    return storage


def has_work_left(service: Service, storage: RunStorage) -> bool:
    """If the run has ended, say so again in the same way, with no model loaded."""
    report_figures(service.progress, storage.last_metrics())
    report_checkpoint(service.progress, storage)
    result = storage.result()
    if result.get("run") != service.run_id:
        return True
    if result["outcome"] == "failed":
        raise RunFailedError(result["cause"])
    service.progress.succeeded = result["outcome"] == "succeeded" and result["step"] >= service.spec.steps
    return not service.progress.succeeded
