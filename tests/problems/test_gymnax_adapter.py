import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from jaxevo.problems import gymnax_control


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


def test_without_gymnax_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ImportError, match=r"extra `rl`.*jax to 0\.11\.2.*Python < 3\.15"):
        gymnax_control("CartPole-v1")


@pytest.mark.parametrize("name", ["Acrobot-v1", "Pendulum-v1", "MountainCarContinuous-v0"])
def test_the_built_in_policy_scores_a_population(gymnax, name):
    problem = gymnax_control(name)
    members = jax.tree.map(lambda leaf: np.stack([leaf, leaf, -3 * leaf]), problem.params)
    returns = np.asarray(jax.vmap(problem.objective, (0, None))(members, jax.random.key(0)))
    assert returns.dtype == np.float32
    assert np.isfinite(returns).all()
    assert returns[0] == returns[1] != 0


def test_a_custom_policy_gets_no_reward_after_termination(gymnax):
    def policy(weights, inputs):
        return (weights @ inputs > 0).astype(int)

    problem = gymnax_control("CartPole-v1", policy=policy, params=np.zeros(4, np.float32))
    assert 7 < problem.validate(problem.params) < 12
    assert problem.validate(np.array([0, 0, 1, 1], np.float32)) > 100


def test_observations_are_scaled_with_and_without_bounds(gymnax):
    inputs = []

    def policy(params, observation):
        inputs.append(observation)
        return jnp.zeros(2)

    problem = gymnax_control("CartPole-v1", policy=policy, params=np.float32(0))
    problem.policy(problem.params, np.array([4.8, 1, 0, 1]))
    position, velocity, angle, spin = np.asarray(inputs[-1])
    assert (position, angle) == pytest.approx((1, 0))
    assert 1.1 < spin < velocity < 4


def test_continuous_actions_span_their_bounds_and_stay_inside(gymnax):
    built_in = gymnax_control("Pendulum-v1")
    params = jax.tree.map(np.zeros_like, built_in.params)
    params[-1]["bias"] -= 20
    assert built_in.policy(params, np.zeros(3)) == -2
    own = gymnax_control("Pendulum-v1", policy=lambda params, inputs: params, params=np.float32(9))
    assert own.policy(own.params, np.zeros(3)) == 2


def test_invalid_arguments_are_named(gymnax):
    with pytest.raises(ValueError, match="Pendulum-v1"):
        gymnax_control("Pendulum")
    with pytest.raises(ValueError, match="params"):
        gymnax_control("Pendulum-v1", policy=lambda params, inputs: inputs)
    with pytest.raises(ValueError, match="policy returned None"):
        gymnax_control("Pendulum-v1", policy=lambda params, inputs: None, params=np.float32(0))
    for name in ("Pendulum-v1", "Acrobot-v1"):
        with pytest.raises(ValueError, match="policy returned"):
            gymnax_control(name, policy=lambda params, inputs: inputs, params=np.float32(0))


def test_the_episode_equals_that_of_the_public_step(gymnax):
    environment, _ = gymnax.make("CartPole-v1")
    wrapped = pytest.importorskip("gymnax.wrappers").FlattenObservationWrapper(environment)
    direct, public = (gymnax_control(x, normalize=True) for x in (environment, wrapped))
    key = jax.random.key(0)
    expected, actual = (x.objective(x.params, key) for x in (public, direct))
    jax.tree.map(np.testing.assert_allclose, actual, expected)


def test_parameters_constructor_arguments_and_the_episode_length_apply(gymnax):
    def measure_episode(**options):
        problem = gymnax_control("MemoryChain-bsuite", **options)
        return problem.policy.input_shape, problem.play(problem.params, jax.random.key(0), 1).length

    assert measure_episode(environment_params={"memory_length": 12, "num_bits": 3}) == ((5,), 13)
    assert measure_episode(episode_length=4) == ((3,), 4)
    with pytest.raises(ValueError, match=r"'length'.*memory_length"):
        measure_episode(environment_params={"length": 12})


def test_an_animation_is_drawn_or_refused_by_name(gymnax, tmp_path):
    problem = gymnax_control("Catch-bsuite")
    problem.save_animation(tmp_path / "a.gif", problem.params, seconds=0.3, width=120)
    with Image.open(tmp_path / "a.gif") as image:
        assert (image.n_frames, image.width) == (3, 120)
    with pytest.raises(ValueError, match="cannot draw MemoryChain"):
        gymnax_control("MemoryChain-bsuite").create_renderer()


def test_a_classic_control_task_is_drawn_quietly(gymnax, tmp_path, capfd):
    pytest.importorskip("pygame")
    problem = gymnax_control("Pendulum-v1")
    capfd.readouterr()
    problem.save_animation(tmp_path / "a.gif", problem.params, seconds=0.1)
    assert capfd.readouterr() == ("", "")
    with Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames == 2
