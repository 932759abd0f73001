import jax
import numpy as np
import pytest

from jaxevo.problems import swing_up
from jaxevo.problems.swing_up import CART_MASS, GRAVITY, POLE_LENGTH, POLE_MASS, TIME_STEP, CartPole


@pytest.fixture(scope="module")
def problem():
    return swing_up(validation_episodes=256)  # All episode counts then share one program.


@pytest.mark.parametrize(("requested", "force"), [(3.0, 3.0), (-500.0, -10.0)])
def test_a_step_obeys_lagranges_equations_with_a_bounded_force(problem, requested, force):
    state = CartPole(0.3, -1.0, 2.0, 4.0)
    _, after, _, _ = problem.environment.step(None, state, requested)
    moment, cos, sin = POLE_MASS * POLE_LENGTH / 2, np.cos(state.angle), np.sin(state.angle)
    mass = [[CART_MASS + POLE_MASS, moment * cos], [moment * cos, POLE_MASS * POLE_LENGTH**2 / 3]]
    expected = np.linalg.solve(mass, [force + moment * sin * state.spin**2, moment * GRAVITY * sin])
    change = np.array([after.velocity - state.velocity, after.spin - state.spin])
    np.testing.assert_allclose(change / TIME_STEP, expected, rtol=1e-4)


def test_an_idle_policy_leaves_the_pole_hanging(problem):
    idle = jax.tree.map(np.zeros_like, problem.params)
    assert 0 < problem.validate(idle) < 5
    assert problem.balanced(idle) == 0


def test_leaving_the_track_ends_the_episode(problem):
    pushing = jax.tree.map(np.zeros_like, problem.params)
    pushing[-1]["bias"] += 9
    assert problem.play(pushing, jax.random.key(0), 256).length.max() <= 25


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_weights_decide_the_dtype(problem, dtype, float64):
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), problem.params)
    assert jax.eval_shape(problem.objective, params, jax.random.key(0)).dtype == dtype
