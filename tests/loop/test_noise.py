"""`target` under noise, and the budget by which operators shrink their steps."""

import itertools
import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.loop import driver, run_state
from tests.loop.common import BATCHES, OPTIMIZER, SIZE, distance, get_snapshot, run_fixed, run_noisy

OUTLIER_BATCHES = [BATCHES[0]] + [BATCHES[0] + sign * 3 for sign in (1, -1)] * 3


def test_outlier_batch_does_not_meet_the_target(monkeypatch):
    result = run_noisy(batches=OUTLIER_BATCHES, target=5, evaluations=2000)
    assert result.history["best_fitness"].min() < 5
    assert (result.stop_reason, result.success) == ("evaluations", False)
    assert 0.85 * 2000 < result.generations * 2 * SIZE < result.evaluations <= 2000
    monkeypatch.setattr(driver, "_CHUNK_SECONDS", 0)
    assert get_snapshot(
        run_noisy(batches=OUTLIER_BATCHES, target=5, evaluations=2000)
    ) == get_snapshot(result)


def test_target_is_met_once_new_draws_confirm_it(tmp_path):
    result = run_noisy(target=2, generations=200, checkpoint_dir=tmp_path)
    assert (result.stop_reason, result.success) == ("target", True)
    assert result.fitness < 2
    assert np.mean([distance(np.asarray(result.best), x.mean(0)) for x in BATCHES]) < 2
    assert get_snapshot(
        run_noisy(target=2, generations=200, checkpoint_dir=tmp_path)
    ) == get_snapshot(result)


@pytest.mark.parametrize(
    ("deviation", "target", "reason"), [(0, 3, "target"), (9, -1, "evaluations")]
)
def test_host_objective_is_confirmed_before_it_meets_the_target(deviation, target, reason):
    noise = itertools.cycle([1, -1, 0])
    result = run_fixed(
        lambda x, centre: distance(x, centre) + deviation * next(noise),
        map=map,
        target=target,
        evaluations=300,
    )
    assert result.history["best_fitness"].min() <= target
    assert (result.stop_reason, result.state.spec.rescore) == (reason, bool(deviation))


def test_budget_follows_the_limits_of_an_extended_run(tmp_path):
    first = run_fixed(evaluations=80, checkpoint_dir=tmp_path)
    assert run_fixed(evaluations=400, state=first.state).state.constants.budget == 480
    assert run_fixed(evaluations=400, checkpoint_dir=tmp_path).state.constants.budget == 400
    explicit = OPTIMIZER.replace(budget=50)
    assert (
        run_fixed(optimizer=explicit, evaluations=400, state=first.state).state.constants.budget
        == 50
    )


@pytest.mark.parametrize("evaluations", [None, 10**6])
def test_budget_follows_the_measured_rate(evaluations, monkeypatch):
    """On a simulated clock, the first generation takes 20 seconds and each other one takes 1."""
    clock, budgets = types.SimpleNamespace(seconds=0), []
    monkeypatch.setattr(run_state.Run, "seconds", property(lambda _: clock.seconds))

    def callback(result):
        clock.seconds = 19 + result.generations
        budgets.append(float(result.state.constants.budget))

    result = run_fixed(seconds=100, evaluations=evaluations, callback=callback, every=1)
    assert result.stop_reason == "seconds"
    assert budgets[15:] == pytest.approx([result.evaluations] * len(budgets[15:]), abs=SIZE)


def test_distant_time_limit_does_not_change_a_run():
    assert get_snapshot(run_noisy(generations=40, seconds=1e5)) == get_snapshot(
        run_noisy(generations=40)
    )


@pytest.mark.parametrize("optimizer", [jaxevo.adaptive(32), jaxevo.mirrored()])
def test_a_noisy_run_never_returns_a_model_that_is_worse_than_its_start(optimizer):
    def compute_loss(w, batch):
        return jnp.sum((w - batch) ** 2)

    batches = 1 + np.random.default_rng(0).standard_normal((4000, 300), np.float32)
    result = jaxevo.minimize(
        compute_loss, jnp.ones(300), optimizer, key=0, batches=batches, evaluations=3200
    )
    assert jnp.sum((optimizer.best(result.state)[0] - 1) ** 2) > 0.1
    np.testing.assert_array_equal(result.best, 1)
