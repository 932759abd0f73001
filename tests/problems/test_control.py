import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.problems import Control
from jaxevo.problems.actions import Box, Discrete
from jaxevo.problems.control import create_control
from jaxevo.problems.policies import Policy
from jaxevo.problems.rollout import Environment

KEY = jax.random.key(0)
UNBOUNDED = Box.create(-np.inf, np.inf, (), None)


def create_problem(steps=1, actions=UNBOUNDED, normalize=False, **options):
    """The observation is a uniform number, fixed in an episode, and the reward is the action."""

    def reset(key, dtype):
        return (jax.random.uniform(key, dtype=dtype),) * 2

    environment = Environment(reset, lambda key, x, action: (x, x, action, jnp.array(False)), steps)
    template = Policy(actions=actions, input_shape=(), is_normalized=normalize)
    return create_control(Control, environment, template, None, **options)


def multiply(params, observation):
    return params * observation


def test_episodes_follow_the_key_and_validation_is_fixed():
    problem = create_problem(policy=multiply, params=np.float32(2), validation_episodes=1000)
    totals = np.asarray(problem.play(problem.params, KEY, 4).total)
    assert len(set(totals)) == 4
    assert problem.objective(problem.params, KEY) == pytest.approx(totals.mean())
    assert problem.objective(problem.params, jax.random.key(1)) != pytest.approx(totals.mean())
    assert problem.validate(problem.params) == problem.validate(problem.params)
    assert problem.validate(problem.params) == pytest.approx(1, abs=0.1)


def test_a_normalized_policy_reads_statistics_and_the_objective_returns_new_ones():
    options = {"policy": multiply, "params": np.float32(1), "episodes": 64}
    problem = create_problem(3, normalize=True, **options)
    fitness, statistics = problem.objective(problem.params, KEY)
    assert statistics.count == 3 * 64
    assert fitness == pytest.approx(3 * statistics.mean)
    params = problem.params | {"statistics": statistics}
    totals = problem.play(params, KEY, 64).total / 3
    assert (totals.mean(), totals.std()) == pytest.approx((0, 1), abs=1e-5)
    assert problem.validate(params).shape == ()


def test_a_carry_passes_from_step_to_step_and_starts_again_in_each_episode():
    def policy(params, observation, carry):
        return carry["count"], {"count": carry["count"] + params}

    problem = create_problem(4, policy=policy, params=np.float32(1), carry={"count": 0.0})
    np.testing.assert_array_equal(problem.play(problem.params, KEY, 2).total, [6, 6])
    action, carry = problem.policy(problem.params, 0.5, problem.policy.initial_carry)
    assert (action, carry) == (0, {"count": 1})
    with pytest.raises(TypeError, match="initial_carry"):
        problem.policy(problem.params, 0.5)


def test_a_key_parameter_gets_a_new_key_at_each_step():
    def policy(params, observation, key):
        return params * jax.random.normal(key)

    problem = create_problem(16, policy=policy, params=np.float32(1))
    assert problem.play(problem.params, KEY, 1000).total.std() == pytest.approx(4, rel=0.1)
    with pytest.raises(TypeError, match="key="):
        problem.policy(problem.params, 0.5)


@pytest.mark.parametrize(
    ("actions", "bias", "mean", "deviation"),
    [
        (Discrete(2, "int32"), [0, np.log(9)], 0.9, 0.3),
        (UNBOUNDED, [3, np.log(np.expm1(2))], 3, 2),
    ],
)
def test_the_built_in_stochastic_policy_samples_its_distribution(actions, bias, mean, deviation):
    problem = create_problem(actions=actions, hidden=(), stochastic=True)
    params = [{"weight": np.zeros((1, 2), np.float32), "bias": np.array(bias, np.float32)}]
    totals = problem.play(params, KEY, 4000).total
    assert (totals.mean(), totals.std()) == pytest.approx((mean, deviation), rel=0.06)


def test_the_built_in_gru_depends_on_earlier_observations():
    problem = create_problem(model="gru", hidden=(4, 3))
    policy = jax.jit(problem.policy)
    carries = [policy(problem.params, x, problem.policy.initial_carry)[1] for x in (-1.0, 1.0)]
    first, second = (policy(problem.params, 0.0, carry)[0] for carry in carries)
    assert abs(first - second) > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes"),
        ({"hiden": (4,)}, "'hiden'.*hidden"),
        ({"model": "lstm"}, "model must be one of"),
        ({"model": "gru", "hidden": ()}, "at least one hidden layer"),
        ({"carry": 0.0}, "carry is for your own policy"),
        ({"policy": multiply, "params": 1.0, "model": "gru"}, "model is a setting"),
        ({"policy": multiply, "params": 1.0, "stochastic": True}, "stochastic is a setting"),
        ({"policy": lambda w, x, carry: x, "params": 1.0, "carry": 0.0}, r"\(action, carry\)"),
        ({"policy": lambda w, x, carry: (x, x), "params": 1.0, "carry": np.zeros(2)}, "shapes"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_problem(**options)
