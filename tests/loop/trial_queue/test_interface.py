"""What a `TrialQueue` takes, returns and refuses."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxevo
from jaxevo.loop.trial_queue.generations import GenerationSearch
from tests.loop.trial_queue.common import (
    SPACE,
    START,
    compute_loss,
    count_distinct,
    create_queue,
    describe_trials,
    run_jobs,
)

MODEL = {"rate": 0.01, "depth": 3, "rule": None, "bias": True, "name": "run"}


def test_trials_are_models_as_a_host_objective_gets_them():
    params = {
        "a": np.full(2, 0.1),
        "b": np.ones(2, np.float16),
        "c": np.array(1j),
        "n": np.arange(2),
    }
    models, optimizer = [], jaxevo.published(4)
    jaxevo.minimize(
        lambda x: models.append(x) or 0.0, params, optimizer, key=3, generations=1, map=map
    )
    queue = jaxevo.TrialQueue(params, optimizer, key=3)
    for trial, model in zip(queue.ask(4), models, strict=True):
        jax.tree.map(lambda *x: np.testing.assert_array_equal(*x, strict=True), trial.params, model)
    queue.add([params], [1.0])
    jax.tree.map(np.testing.assert_array_equal, queue.best.params, params)
    assert not jax.config.jax_enable_x64


def test_typed_leaves_are_python_values():
    trial = pickle.loads(pickle.dumps(create_queue("typed")[0].ask()[0]))
    expected = {"rate": pytest.approx(10**-2.5), "depth": 6, "rule": "sgd", "bias": False}
    assert trial.params == expected | {"name": "run"}
    assert [type(trial.params[name]) for name in expected] == [float, int, str, bool]


def test_a_changed_model_does_not_change_the_queue():
    queue, _ = create_queue()
    (trial,) = queue.ask()
    trial.params[:] = 0
    queue.tell(trial, 1)
    queue.best.params[:] = 0
    np.testing.assert_array_equal(queue.best.params, START)


@pytest.mark.parametrize("maximize", [False, True])
@given(
    st.lists(
        st.tuples(st.integers(0, 20), st.integers(0, 99), st.none() | st.floats()), max_size=25
    )
)
def test_best_and_pending_follow_any_sequence_of_calls(maximize, calls):
    queue, pending, scores = create_queue(maximize=maximize)[0], [], []
    for count, index, fitness in calls:
        pending += [trial.id for trial in queue.ask(count if index % 3 else count % 2)]
        for _ in range(min(index % 11, len(pending))):
            queue.tell(pending.pop(index % len(pending)), fitness)
            scores += [] if fitness is None or not np.isfinite(fitness) else [fitness]
    assert [trial.id for trial in queue.pending] == pending
    assert (queue.best and queue.best.fitness) == (max if maximize else min)(scores, default=None)
    assert count_distinct(queue.trials) == len(queue.trials)
    assert all(abs(trial.params).max() <= 5 for trial in queue.trials)


@pytest.mark.parametrize(
    ("trial", "fitness", "options", "error", "message"),
    [
        (0, 1.0, {}, ValueError, "Trial 0 already has a result"),
        (2, 1.0, {}, ValueError, "No trial has the id 2"),
        (-1, 1.0, {}, ValueError, "id must be an integer of at least 0"),
        (True, 1.0, {}, TypeError, "id must be an integer"),
        (START, 1.0, {}, TypeError, "id must be an integer"),
        (1, [1.0, 2.0], {}, ValueError, r"shape \(\), but it has \(2,\).*pareto"),
        (1, "1.5", {}, TypeError, "fitness must be real numbers"),
        (1, 1j, {}, TypeError, "fitness must be real numbers"),
        (1, {"loss": 1.0}, {}, TypeError, "fitness must be real numbers"),
        (1, 1.0, {"constraints": [0.0]}, ValueError, "the queue has constraints=0"),
    ],
)
def test_an_invalid_tell_changes_nothing(trial, fitness, options, error, message):
    queue, _ = create_queue()
    queue.tell(queue.ask(2)[0], jnp.bfloat16(2))
    before = describe_trials(queue.trials)
    with pytest.raises(error, match=message):
        queue.tell(trial, fitness, **options)
    assert describe_trials(queue.trials) == before
    assert repr(queue) == "<TrialQueue with 1 finished and 1 pending trials>"


def test_add_takes_a_list_or_stacked_models():
    models = [MODEL, MODEL | {"rate": np.float32(1e-5), "rule": "adam"}]
    stacked = {name: [model[name] for model in models] for name in MODEL}
    queues = [create_queue("typed")[0] for _ in range(3)]
    queues[0].add(models, [2.0, None])
    queues[1].add(stacked, np.array([2.0, np.nan]))
    queues[2].add(stacked | {"name": "run", "depth": jnp.array([3, 3])}, (2, np.inf))
    for queue in queues:
        assert [x.params for x in queue.trials] == [MODEL, MODEL | {"rate": 1e-5, "rule": "adam"}]
        np.testing.assert_array_equal([x.fitness for x in queue.trials], [2.0, np.nan])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MODEL | {"rate": 2.0}, r"rate must be a value of real"),
        (MODEL | {"depth": 2.5}, "depth must be an integer"),
        (MODEL | {"rule": "lion"}, "rule must be an option"),
        (MODEL | {"name": "other"}, "name is not searched"),
        ({"rate": 0.1}, "structure differs"),
    ],
)
def test_add_refuses_a_model_outside_the_domain(model, message):
    queue, _ = create_queue("typed")
    with pytest.raises(ValueError, match=f"index 1 is invalid.*{message}"):
        queue.add([MODEL, model], [1.0, 2.0])
    assert queue.trials == []


@pytest.mark.parametrize(
    ("models", "fitness", "message"),
    [
        ([[0, 1, 5.1]], [1], "value 5.1, outside the search space.*-5.0 and 5.0"),
        ([[0, 2, 0]], [1], "value 2.0, outside the search space.*1.0 and 1.0"),
        ([[np.nan, 1, 0]], [1], "value nan"),
        ([[0, 1]], [1], r"must have shape \(3,\)"),
        ([[0, 1, 0]], [1, 2], "models has 1 entries, but fitness has 2"),
        (np.ones((3, 3)), [1, 2], "2 rows in each searched leaf"),
    ],
)
def test_add_refuses_a_model_outside_the_bounds(models, fitness, message):
    queue = jaxevo.TrialQueue(START, jaxevo.published(8, lower=[-5, 1, -5], upper=[5, 1, 5]))
    with pytest.raises(ValueError, match=message):
        queue.add(models, fitness)
    queue.add(np.array([[-5, 1, 5]]), [1])
    assert [trial.params.tolist() for trial in queue.trials] == [[-5, 1, 5]]
    assert {trial.params[1] for trial in run_jobs(queue, np.sum, 20).trials} == {1}


def test_a_masked_leaf_keeps_its_value():
    queue = jaxevo.TrialQueue(SPACE, jaxevo.published(4, mask=lambda name: name != "rule"))
    with pytest.raises(ValueError, match="rule is not searched"):
        queue.add([MODEL], [1.0])
    queue.add([MODEL | {"rule": "sgd"}], [1.0])
    assert {trial.params["rule"] for trial in [*queue.ask(3), queue.best]} == {"sgd"}


@pytest.mark.parametrize(
    ("params", "optimizer", "options", "message"),
    [
        (START, jaxevo.adaptive(rescore=True), {}, "rescore=True"),
        (START, jaxevo.mirrored(), {}, "mirrored"),
        (START, jaxevo.adaptive(encoding=jaxevo.low_rank(1)), {}, "an encoding"),
        (START, jaxevo.adaptive(dtype=jnp.bfloat16), {}, "dtype"),
        (np.ones(100_001), None, {}, "more than 100,000 genes"),
        (START, jaxevo.adaptive(maximize=True), {"maximize": False}, "optimizer has maximize=True"),
        (START, jaxevo.pareto(["min", "max"]), {"maximize": True}, "vector objective"),
        (START, None, {"constraints": -1}, "constraints must be an integer"),
    ],
)
def test_refuses_a_setting_by_name(params, optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        jaxevo.TrialQueue(params, optimizer, **options)


def test_solutions_needs_an_optimizer_that_finds_a_set():
    with pytest.raises(ValueError, match="Use best"):
        _ = create_queue()[0].solutions


def test_an_interrupted_ask_changes_nothing(monkeypatch):
    queue, expected = (run_jobs(*create_queue(), 30, 4) for _ in range(2))
    propose, points = GenerationSearch.propose_new_point, []

    def interrupt_third_call(search):
        points.append(propose(search))
        if len(points) == 3:
            raise KeyboardInterrupt
        return points[-1]

    monkeypatch.setattr(GenerationSearch, "propose_new_point", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        queue.ask(5)
    assert describe_trials(queue.ask(9)) == describe_trials(expected.ask(9))


def test_threads_share_a_queue(tmp_path):
    queue, _ = create_queue("typed", directory=tmp_path)
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda _: run_jobs(queue, compute_loss, 10, 2), range(8)))
    trials = queue.trials
    assert count_distinct(trials) == len(trials) == 80
    assert all(trial.fitness == compute_loss(trial.params) for trial in trials)
    assert queue.best.fitness == min(trial.fitness for trial in trials)
    reopened, _ = create_queue("typed", directory=tmp_path)
    assert describe_trials(reopened.trials) == describe_trials(trials)
