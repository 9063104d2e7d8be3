import numpy as np
import pytest
import torch

from headway.episodes.group import Episode, Group, Segment
from headway.errors import RunFailedError
from headway.policy.hardware import Hardware
from headway.policy.loading import load_policy
from headway.policy.memory import Tenants
from headway.rollout.engines.interface import Answer
from headway.trainer.packing import PackSize
from headway.trainer.samples import ScoredGroup
from headway.trainer.state import TrainerState
from tests.support import tiny
from tests.support.reference import (
    finish,
    job_for,
    learner_for,
    plain_logprobs,
    plain_model,
    policy_of,
    random_ids,
    scheduler_for,
    scored_group,
)
from tests.support.specs import make_spec
from tests.support.stored import claimed

ONE_PACK, PACK_PER_GROUP, PACK_PER_EPISODE = PackSize(10_000, 10_000), PackSize(1, 10_000), PackSize(1, 1)


def group_from(model, prompt, answer_ids, rewards, temperature=1.0, shift=lambda length: 0.0):
    """A group as if `model` had sampled it at version 0, but for a `shift` of its logprobs."""
    with torch.no_grad():
        logprobs = [plain_logprobs(model, prompt, ids, temperature).numpy() + shift(len(ids)) for ids in answer_ids]
    answers = [Answer(ids, each, [0] * len(ids)) for ids, each in zip(answer_ids, logprobs, strict=True)]
    return scored_group(prompt, answers, rewards)


def simple_batch(folder, rewards=(0, 1), **options):
    answers = [random_ids(1, 1), random_ids(9, 2)]
    return [group_from(plain_model(folder), random_ids(6, 0), answers, rewards, **options)]


def gradients(model):
    return {name: weight.grad.cpu() for name, weight in model.named_parameters()}


def weights_of(learner):
    return {name: weight.detach().clone() for name, weight in learner.policy.named_weights().items()}


def plain_grpo_loss(model, batch, temperature):
    """Written from the formulas, one answer at a time."""
    total, tokens = 0, 0
    for scored in batch:
        prompt, *answers = scored.group.segments
        mean, spread = np.nanmean(scored.rewards), np.nanstd(scored.rewards, ddof=1)
        for answer, reward in zip(answers, scored.rewards, strict=True):
            if not np.isnan(reward):
                logprobs = plain_logprobs(model, prompt.ids.tolist(), answer.ids.tolist(), temperature)
                ratio = (logprobs - torch.tensor(answer.logprobs)).exp()
                total -= (ratio * (ratio >= 0.5) * (ratio <= 2)).sum() * (reward - mean) / (spread + 1e-6)
                tokens += len(answer.ids)
    return total / tokens


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_logprobs_loss_and_gradients_match_plain_transformers(tiny_model, kind):
    model, rng = plain_model(tiny_model(kind)), np.random.default_rng(0)
    shapes = [(13, [1, 9, 4], [0, 1, 0.5]), (1, [12, 2, 3], [1, np.nan, 0]), (4, [5, 6], [1, 1]), (20, [7, 7], [2, 0])]
    shifts = []

    def stale(length):
        shifts.append(rng.normal(0, 0.5, length))
        return shifts[-1]

    batch = [
        group_from(
            model, random_ids(prompt, 99), [random_ids(n, i) for i, n in enumerate(lengths)], rewards, 0.7, stale
        )
        for prompt, lengths, rewards in shapes
    ]
    expected = plain_grpo_loss(model, batch, 0.7)
    expected.backward()

    spec = make_spec(sampling={"temperature": 0.7}, algorithm={"correction": {"low": 0.5, "high": 2}})
    learner = learner_for(policy_of(tiny_model(kind)), spec, ONE_PACK)
    loss, observed = learner.accumulate_gradient(batch, version=1)
    with_advantage = np.concatenate([shifts[index] for index in (0, 1, 3, 5, 8, 9)])
    np.testing.assert_allclose(observed.log_ratio_K, -with_advantage, atol=2e-4)
    assert observed.masked_K.any()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    torch.testing.assert_close(gradients(learner.policy.model), gradients(model), atol=3e-5, rtol=1e-3)


def test_the_gradient_does_not_depend_on_the_packs(tiny_model):
    """Pitfall 6."""
    batch, found = simple_batch(tiny_model()) + simple_batch(tiny_model(), (3, 1)) + simple_batch(tiny_model()), []
    for size, packs in ((ONE_PACK, 1), (PACK_PER_GROUP, 3), (PACK_PER_EPISODE, 6)):
        learner, calls = learner_for(policy_of(tiny_model()), make_spec(), size), []
        learner.policy.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        learner.accumulate_gradient(batch, 0)
        assert len(calls) == packs
        found.append(gradients(learner.policy.model))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gemma3_text", "granite"])
@pytest.mark.parametrize("size", [ONE_PACK, PACK_PER_EPISODE])
def test_a_deeper_tree_trains_each_sampled_token_once_in_its_context(tiny_model, kind, size):
    model = plain_model(tiny_model(kind))
    prompt, turn, tool, left, right = (random_ids(length, length) for length in (6, 4, 3, 5, 2))
    shared, to_left, to_right = (
        plain_logprobs(model, *pair) for pair in ((prompt, turn), (prompt + turn + tool, left), (prompt + turn, right))
    )
    segments = [
        Segment.given(prompt),
        Segment.sampled(0, turn, shared.detach(), [0] * 4),
        Segment.given(tool, parent=1),
        Segment.sampled(2, left, to_left.detach(), [0] * 5),
        Segment.sampled(1, right, to_right.detach(), [0] * 2),
    ]
    group = Group(segments, [Episode(3, True, []), Episode(4, True, [])], {})
    learner = learner_for(policy_of(tiny_model(kind)), make_spec(), size)
    learner.accumulate_gradient([ScoredGroup(group, np.array([1.0, 0.0]))], 0)
    (-(shared.sum() + to_left.sum() - to_right.sum()) * 0.5**0.5 / 11).backward()
    torch.testing.assert_close(gradients(learner.policy.model), gradients(model), atol=3e-5, rtol=1e-3)


def test_a_prompt_is_computed_once_and_equal_rewards_cost_no_forward_pass(tiny_model):
    learner, seen = learner_for(policy_of(tiny_model()), make_spec()), []
    learner.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    learner.step(simple_batch(tiny_model(), (1, 1)) + simple_batch(tiny_model()), 0)
    assert seen == [6 + 0 + 8]

    before, result = weights_of(learner), learner.step(simple_batch(tiny_model(), (1, 1)), 1)
    assert seen == [14]
    assert (result.drift, result.metrics["staleness"], result.metrics["equal_reward_share"]) == (None, None, 1)
    torch.testing.assert_close(weights_of(learner), before, atol=0, rtol=0)


@pytest.mark.parametrize(("precision", "rounding"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "gpt2", "granite", "qwen3_5_text"])
def test_with_unchanged_weights_the_ratio_is_one_at_any_temperature(tiny_model, kind, precision, rounding):
    """Pitfall 1. Top-p is refused; see the run file's tests."""
    hardware, job = Hardware.detect(precision, gpu_kernels=False), job_for(random_ids(10, 0), temperature=0.6)
    sampler = load_policy(tiny_model(kind), hardware, hardware.dtype)
    assert sampler.is_fast == (kind in tiny.FAST)
    finish(scheduler_for(sampler), job)
    learner = learner_for(policy_of(tiny_model(kind), precision), make_spec(sampling={"temperature": 0.6}))
    metrics = learner.step([scored_group(job.request.prompt, job.answers, [0, 1, 0, 1])], 0).metrics
    assert metrics["logprob_gap"] < rounding
    assert metrics["grad_norm"] > 0
    assert {weight.dtype for weight in learner.policy.parameters()} == {torch.float32}


def test_large_attention_scores_lose_nothing_in_bfloat16(tmp_path):
    """Qwen2's biases add thousands to every score. Here they lie in a dimension that does not rotate."""
    model = plain_model(tiny.write_model(tmp_path, "qwen2", rope_parameters={"rope_theta": 1e12})).bfloat16().float()
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            weight.data[7::8] = 64 if name.endswith("bias") else 0
    model.save_pretrained(tmp_path)
    hardware, job = Hardware.detect("bfloat16", gpu_kernels=False), job_for(random_ids(10, 0), max_tokens=40)
    finish(scheduler_for(load_policy(tmp_path, hardware, hardware.dtype)), job)
    for answer in job.answers:
        expected = plain_logprobs(model, job.request.prompt, answer.ids)
        assert (torch.tensor(answer.logprobs) - expected).abs().mean() < 0.05
    learner = learner_for(policy_of(tmp_path, "bfloat16"), make_spec())
    assert learner.step([scored_group(job.request.prompt, job.answers, [0, 1, 0, 1])], 0).metrics["logprob_gap"] < 0.05


def test_a_sampler_that_disagrees_stops_the_run_but_a_stale_one_does_not(tiny_model):
    """Pitfall 2."""
    learner, batch = learner_for(policy_of(tiny_model()), make_spec()), simple_batch(tiny_model(), shift=lambda _: 0.5)
    before = weights_of(learner)
    with pytest.raises(RunFailedError, match="the engine and the trainer disagree"):
        learner.step(batch, version=0)
    torch.testing.assert_close(weights_of(learner), before, atol=0, rtol=0)

    metrics = learner.step(batch, version=2).metrics
    kl = np.exp(-0.5) - 1 + 0.5
    assert (metrics["logprob_gap"], metrics["kl"]) == pytest.approx((0.5, kl), abs=1e-4)
    assert metrics["staleness"] == pytest.approx(0.4 + 0.3 * 2 / 5, abs=1e-4)


def test_an_end_token_that_is_also_the_pad_token_is_trained_on(tiny_model):
    """Pitfall 4."""
    model, prompt = plain_model(tiny_model()), random_ids(5, 0)
    assert model.config.pad_token_id == model.config.eos_token_id == tiny.END
    learner = learner_for(policy_of(tiny_model()), make_spec())
    learner.accumulate_gradient([group_from(model, prompt, [[7, tiny.END], [7, 8]], [1, 0])], 0)
    # The shared first token cancels out, which leaves the end token against its rival.
    ended, went_on = (plain_logprobs(model, prompt, [7, last])[-1] for last in (tiny.END, 8))
    (-(ended - went_on) * 0.5**0.5 / 4).backward()
    torch.testing.assert_close(gradients(learner.policy.model), gradients(model), atol=3e-5, rtol=1e-3)


def test_small_updates_add_up_even_for_a_bfloat16_model(tmp_path, tiny_model):
    """Pitfall 7."""
    plain_model(tiny_model()).bfloat16().save_pretrained(tmp_path / "model")
    spec = make_spec(model={"name": "m", "precision": "bfloat16"}, algorithm={"learningRate": 1e-6})
    learner = TrainerState(spec, claimed(tmp_path / "run"), tmp_path / "model", Tenants(0, True)).learner
    weight = learner.policy.named_weights()["model.norm.weight"]
    assert weight[0] == 1
    for _ in range(100):
        weight.grad = torch.full_like(weight, 0.01)
        learner.update(1e-6)
    assert 1 - weight[0].item() == pytest.approx(1e-4, rel=0.05)


@pytest.mark.parametrize(("warmup", "version", "share"), [(10, 1, 0.2), (10, 9, 1), (10, 50, 1), (0, 1, 1)])
def test_the_learning_rate_warms_up_by_the_step(tiny_model, warmup, version, share):
    learner = learner_for(policy_of(tiny_model()), make_spec(algorithm={"learningRate": 0.01, "warmupSteps": warmup}))
    before, metrics = weights_of(learner), learner.step(simple_batch(tiny_model()), version).metrics
    # Adam's first update moves a weight by the learning rate, whatever its gradient.
    moved = max((weight - before[name]).abs().max().item() for name, weight in weights_of(learner).items())
    assert (moved, metrics["learning_rate"]) == pytest.approx((0.01 * share, 0.01 * share), rel=1e-3)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_gradient_changes_no_weight_and_a_series_fails_the_run(tiny_model, poison):
    """Pitfall 13."""
    learner, batch = learner_for(policy_of(tiny_model()), make_spec()), simple_batch(tiny_model())
    for _ in range(2):
        hook = learner.policy.head.weight.register_hook(lambda gradient: gradient + poison)
        before = weights_of(learner)
        assert [learner.step(batch, 1).metrics["update_skipped"] for _ in range(2)] == [True, True]
        torch.testing.assert_close(weights_of(learner), before, atol=0, rtol=0)
        hook.remove()
        assert not learner.step(batch, 1).metrics["update_skipped"]
    learner.policy.head.weight.register_hook(lambda gradient: gradient + poison)
    with pytest.raises(RunFailedError, match="NaN or infinite in 3 steps in a row"):
        for _ in range(3):
            learner.step(batch, 1)


def test_a_step_that_is_interrupted_leaves_no_trace(tiny_model):
    learners, batch = [learner_for(policy_of(tiny_model()), make_spec()) for _ in range(2)], simple_batch(tiny_model())

    def stop_in_the_backward_pass():
        if learners[0].policy.model.model.norm.weight.grad is not None:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        learners[0].step(simple_batch(tiny_model(), (1, 0)), 0, stop_in_the_backward_pass)
    first, second = (learner.step(batch, 0).metrics["grad_norm"] for learner in learners)
    assert first == pytest.approx(second)


def with_memory_for(policy, budget):
    """Makes a pass fail as a GPU would, in its backward half, if its forward half keeps more than `budget` bytes."""
    forward, kept = policy.forward, []

    def keep(tensor):
        kept[-1] += tensor.nbytes * (not tensor.is_leaf)
        return tensor.detach()

    def fail(_):
        if kept[-1] > budget:
            raise torch.OutOfMemoryError

    def limited(*arguments):
        kept.append(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return forward(*arguments)

    policy.forward = limited
    policy.model.get_input_embeddings().weight.register_hook(fail)
    return kept


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_running_out_of_memory_halves_the_pack_and_then_recomputes_for_the_same_gradient(tiny_model, kind):
    answers = [random_ids(length, length) for length in (3, 9, 50, 4)]
    batch = [group_from(plain_model(tiny_model(kind)), random_ids(6, n), answers, [0, 1, 1, 0]) for n in range(3)]

    def learn(budget, size):
        learner = learner_for(policy_of(tiny_model(kind)), make_spec(), size)
        kept = with_memory_for(learner.policy, budget)
        loss, observed = learner.accumulate_gradient(batch, 0)
        return (loss, len(observed.log_ratio_K), gradients(learner.policy.model)), kept

    expected, by_episode = learn(float("inf"), PACK_PER_EPISODE)
    found, kept = learn(max(by_episode) - 1, ONE_PACK)
    assert kept[0] > max(by_episode) > kept[-1]
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=1e-3)
    with pytest.raises(RunFailedError, match="does not fit in memory"):
        learn(0, ONE_PACK)
