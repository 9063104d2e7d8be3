from headway.runtime.last_words import LastWords
from headway.wire.live_pb2 import Progress
from headway_operator.cache import Cache
from headway_operator.merge import merge


def pod(version, uid="a", **state):
    labels = {"headway.dev/run-uid": "run", "headway.dev/role": "trainer", "headway.dev/attempt": "1"}
    metadata = {"namespace": "team", "name": uid, "uid": uid, "resourceVersion": str(version), "labels": labels}
    return {
        "metadata": metadata | {"creationTimestamp": "2030-01-01T00:00:00Z"},
        "spec": {},
        "status": {"containerStatuses": [{"name": "main", "restartCount": version, "state": state}]},
    }


def terminated(**fields):
    return {"terminated": {"finishedAt": "2030-01-01T00:00:09Z", **fields}}


def test_a_late_event_does_not_undo_a_newer_one():
    cache = Cache()
    for version in (10, 9):
        cache.see("Pod", pod(version))
    assert cache.families["team", "run"].pods[0].restarts == 10


def test_a_late_event_does_not_bring_back_a_deleted_pod():
    cache = Cache()
    cache.see("Pod", pod(10), gone=True)
    cache.see("Pod", pod(9))
    assert not cache.families["team", "run"].pods


def test_a_pod_of_another_namespace_is_not_the_runs_whatever_its_labels():
    cache = Cache()
    cache.see("Pod", merge(pod(1), {"metadata": {"namespace": "other"}}))
    assert not cache.families["team", "run"].pods


def test_a_list_removes_what_it_lacks_but_not_what_was_made_after_it():
    cache = Cache()
    for version, uid in enumerate(["listed", "deleted", "newer"], 1):
        cache.see("Pod", pod(version, uid))
    cache.keep_only("Pod", {"listed"}, 2)
    assert [each.name for each in cache.families["team", "run"].pods] == ["listed", "newer"]


def test_a_trainers_last_words_outlive_its_pod():
    cache, words = Cache(), LastWords("", Progress(step=7)).encode().decode()
    cache.see("Pod", pod(1, **terminated(exitCode=0, message=words)), gone=True)
    assert (
        not cache.families["team", "run"].pods
        and cache.families["team", "run"].trainer_exits["1"].words.progress.step == 7
    )


def test_running_out_of_memory_is_named_and_not_the_logs_last_line():
    cache = Cache()
    cache.see("Pod", pod(1, **terminated(exitCode=137, reason="OOMKilled", message="loading shard 3")))
    assert "out of memory" in cache.families["team", "run"].pods[0].exit.words.cause
