import json
import math
import zlib

import pytest

from headway.controller.incarnation import Incarnation, Rows
from headway.wire.episodes_pb2 import Attempt, Failure, Ref
from tests.support.specs import SYNCHRONOUS, make_spec


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def start(size=4, gap=2, ratio=1.0, version=0, cursor="", rows=100, clock=None, **settings):
    adaptive = {"maxVersionGap": gap, "minAsyncRatio": ratio, "maxAsyncRatio": ratio}
    spec = make_spec(**{"algorithm": {"promptsPerStep": size}, "adaptiveAsync": adaptive} | settings)
    controller = Incarnation(spec, Rows(rows, f"{rows} rows"), version, cursor, clock or Clock())
    controller.replica_holds(0, version)
    return controller


def ref(draw, outcome=None):
    failure = Failure(outcome=outcome, detail="the detail") if outcome else None
    return Ref(attempt=Attempt(draw=draw.number, number=draw.attempt), failure=failure)


def score(controller, draws):
    for draw in draws:
        controller.scored(ref(draw))


def train(controller):
    batch = controller.next_batch()
    if batch:
        controller.finish_step(controller.version + 1, None)
        controller.replica_holds(0, controller.version)
    return batch


def numbers(batch):
    return [each.attempt.draw for each in batch.refs]


@pytest.mark.parametrize(("ratio", "admitted"), [(0, 10), (0.01, 11), (0.02, 11), (0.5, 35), (1, 60)])
def test_every_fraction_of_the_ratio_means_something(ratio, admitted):
    assert len(start(size=10, gap=5, ratio=ratio).grant_leases()) == admitted


def test_a_resumed_run_admits_no_more_than_a_fresh_one():
    """Pitfall 16."""
    controller = start(version=100, cursor=json.dumps({"next_draw": 402, "unsettled": [397, 399], "pid": {}}))
    assert [draw.number for draw in controller.grant_leases()] == [397, 399, *range(402, 412)]
    assert controller.grant_leases() == []


def test_admission_waits_for_the_replica_to_hold_the_weights_and_stops_at_the_last_step():
    controller = start(steps=4)
    score(controller, controller.grant_leases())
    for version, expected in ((1, 4), (2, 0)):
        controller.next_batch()
        controller.finish_step(version, None)
        assert controller.grant_leases() == []
        controller.replica_holds(0, version)
        assert len(controller.grant_leases()) == expected


def test_training_waits_for_a_slow_answer_and_does_not_drop_it():
    """Pitfall 17."""
    controller = start()
    slow, *others = controller.grant_leases()
    score(controller, others)
    for _ in range(5):
        train(controller)
        score(controller, controller.grant_leases())
    assert controller.version == 2
    score(controller, [slow])
    assert slow.number in numbers(controller.next_batch())


def test_after_a_restart_the_untrained_draws_are_each_trained_once():
    """Pitfall 18."""
    before = start(size=2, gap=3, steps=4)
    score(before, draws := before.grant_leases())
    saved = train(before)
    assert (len(draws), numbers(saved)) == (8, [0, 1])
    after = start(size=2, gap=3, steps=4, version=1, cursor=saved.cursor_json)
    score(after, after.grant_leases())
    assert [number for _ in range(3) for number in numbers(train(after))] == [2, 3, 4, 5, 6, 7]


def test_fewer_usable_rows_than_a_batch_go_into_further_epochs():
    """Pitfalls 22 and 29."""
    controller = start(rows=3, adaptiveAsync=SYNCHRONOUS)
    while draws := controller.grant_leases():
        for draw in draws:
            controller.scored(ref(draw, "prompt_too_long" if controller.locate(draw)[1] else None))
    settled = controller.next_batch().settled
    assert [(each.epoch, each.row) for each in settled if each.outcome == "trained"] == [(n, 0) for n in range(4)]
    assert {each.outcome for each in settled if each.row} == {"prompt_too_long"}
    assert controller.diagnosis.fatal is None


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        ("prompt_too_long", "none of the 100 rows can be used"),
        ("empty_answer", "the engine returned nothing"),
        ("reward_error", "no reward arrived"),
        ("no_reward", "no reward arrived"),
    ],
)
def test_a_run_whose_every_draw_fails_ends_with_that_cause(outcome, cause):
    """Pitfalls 23 and 29."""
    controller = start(clock=(clock := Clock()))
    for clock.now in range(0, 3000, 300):
        controller.replica_holds(0, 0, healthy=True)
        for draw in controller.grant_leases():
            controller.scored(ref(draw, outcome))
    assert controller.next_batch() is None
    assert cause in controller.diagnosis.fatal
    assert "the detail" in controller.diagnosis.fatal


@pytest.mark.parametrize(("generated", "cause"), [(False, "engine returned nothing"), (True, "no reward arrived")])
def test_silence_ends_the_run_and_names_the_stage(generated, cause):
    """Pitfall 23."""
    controller = start(clock=(clock := Clock()), stallSeconds=30)
    for clock.now in range(32):
        assert controller.diagnosis.fatal is None
        for draw in controller.grant_leases():
            if generated:
                controller.generated(ref(draw).attempt)
        controller.tick()
    assert cause in controller.diagnosis.fatal


def test_a_long_save_or_training_step_is_no_stall():
    controller = start(clock=(clock := Clock()), stallSeconds=30)
    score(controller, controller.grant_leases())
    clock.now = 500
    controller.tick()
    controller.next_batch()
    clock.now = 1000
    controller.tick()
    controller.finish_step(1, None)
    controller.tick()
    assert controller.diagnosis.fatal is None


def test_an_idle_lease_goes_to_another_replica_and_only_the_new_attempt_counts():
    controller = start(size=2, ratio=0, clock=(clock := Clock()), stallSeconds=30)
    idle, busy = controller.grant_leases()
    old = ref(idle)
    controller.replica_holds(1, 0)
    clock.now = 8
    controller.renew(ref(busy).attempt)
    clock.now = 11
    controller.tick()
    assert [(draw.number, draw.attempt, draw.replica, draw.due) for draw in controller.grant_leases()] == [(0, 2, 1, 2)]
    score(controller, [busy])
    assert not controller.scored(old)
    assert controller.next_batch() is None
    score(controller, [idle])
    assert numbers(controller.next_batch()) == [0, 1]


def test_repeated_refs_batches_and_reports_change_nothing():
    controller = start()
    draws = controller.grant_leases()
    score(controller, draws + draws)
    batch = controller.next_batch()
    assert controller.next_batch() is batch
    assert controller.scored(ref(draws[0])), "its payload is in training, and must not be freed"
    assert (len(controller.finish_step(1, 0.1)), controller.finish_step(1, 0.1)) == (4, [])
    assert not controller.scored(ref(draws[0]))
    assert numbers(controller.next_batch()) == [4, 5, 6, 7]


def test_the_ratio_follows_measured_steps_only_and_survives_a_join():
    controller, ratios = start(adaptiveAsync={}), []
    for measured in (0.0, None, 0.0, None):
        score(controller, controller.grant_leases())
        batch = controller.next_batch()
        controller.finish_step(controller.version + 1, measured)
        controller.replica_holds(0, controller.version)
        ratios.append(controller.ratio)
    assert 0.1 < ratios[0] == ratios[1] < ratios[2] == ratios[3]
    assert start(adaptiveAsync={}, version=4, cursor=batch.cursor_json).ratio == ratios[3]


def test_a_cursor_is_not_applied_to_other_data():
    controller = start()
    score(controller, controller.grant_leases())
    cursor = train(controller).cursor_json
    assert start(version=1, cursor=cursor).diagnosis.fatal is None
    assert "data.train has changed" in start(version=1, cursor=cursor, rows=101).diagnosis.fatal


def test_a_replica_that_holds_the_last_group_gets_no_lease_until_it_is_healthy():
    """Pitfall 15."""
    controller = start(size=2, ratio=0, clock=(clock := Clock()), stallSeconds=30)
    done, last = controller.grant_leases()
    score(controller, [done])
    for pause in (1, 2, 4):
        clock.now += 11
        controller.tick()
        clock.now += pause - 0.1
        controller.replica_holds(0, 0, healthy=True)
        clock.now += 0.1
        controller.replica_holds(0, 0)
        assert controller.is_benched(0) and not controller.grant_leases()
        controller.replica_holds(0, 0, healthy=True)
        assert controller.grant_leases() == [last]
        controller.renew(ref(last).attempt)
    score(controller, [last])
    assert numbers(train(controller)) == [0, 1]


@pytest.mark.parametrize("size", [2, 32])
def test_a_replica_that_is_quick_to_answer_nothing_costs_no_draw(size):
    controller, in_hand, settled = start(size=size, ratio=0), [], []
    controller.replica_holds(1, 0)
    while controller.version < 5:
        while granted := controller.grant_leases():
            in_hand += [draw for draw in granted if draw.replica == 0]
            for draw in (draw for draw in granted if draw.replica == 1):
                controller.scored(ref(draw, "empty_answer"))
        score(controller, in_hand)
        settled += [(each.draw, each.outcome) for each in train(controller).settled]
        controller.replica_holds(1, controller.version)
    assert sorted(settled) == [(draw, "trained") for draw in range(5 * size)]
    assert controller.is_benched(1) and not controller.diagnosis.fatal


def test_a_replica_that_passes_its_trial_and_never_delivers_does_not_go_on_for_ever():
    controller = start(clock=(clock := Clock()), stallSeconds=30)
    for clock.now in range(300):
        controller.replica_holds(0, 0, healthy=True)
        for draw in controller.grant_leases():
            controller.renew(ref(draw).attempt)
        controller.tick()
    assert "leases of draw" in controller.diagnosis.fatal


def steps_until_failure(left_out, **settings):
    """`left_out` gives, for a draw, how many of its four answers get no reward."""
    controller = start(ratio=0, **settings)
    while controller.version < 200 and not controller.diagnosis.fatal:
        for draw in controller.grant_leases():
            count = left_out(draw.number)
            scored = ref(draw, "reward_error" if count == 4 else None)
            scored.rewards.extend([math.nan] * count + [1] * (4 - count))
            scored.reward_error = "the detail" if count else ""
            controller.scored(scored)
        train(controller)
    assert not controller.diagnosis.fatal or "the detail" in controller.diagnosis.fatal
    return controller.diagnosis.fatal and controller.version


def test_over_a_tenth_of_the_rewards_missing_for_several_steps_fails_the_run_and_chance_does_not():
    """Pitfall 27."""
    assert steps_until_failure(lambda draw: 1) == 5
    assert 5 <= steps_until_failure(lambda draw: 4 * (draw % 2)) <= 6
    assert not steps_until_failure(lambda draw: int(draw % 4 == 0))
    assert not steps_until_failure(lambda draw: int(draw % 20 < 16))
    assert not steps_until_failure(lambda draw: 4 * (zlib.crc32(bytes(draw)) % 20 == 0))
    assert not steps_until_failure(lambda draw: 1, reward={"functions": [{"name": "math"}], "maxErrorShare": 0.25})


def test_however_slow_the_trainer_or_the_reward_is_no_more_draws_are_made():
    for slow in ("trainer", "reward"):
        controller, made = start(clock=(clock := Clock()), stallSeconds=1e6), 0
        for clock.now in range(0, 500_000, 1000):
            for draw in controller.grant_leases():
                made += 1
                controller.generated(ref(draw).attempt) if slow == "reward" else controller.scored(ref(draw))
            controller.next_batch()
            controller.tick()
        assert made == 12
