import importlib.util
import sys

import jax
import numpy as np
import pytest

from jaxevo.problems import brax_control, playground_control
from jaxevo.problems.animation import BODY_COLOR
from jaxevo.problems.physics import select_state

KEY = jax.random.key(0)

needs_physics = pytest.mark.skipif(
    importlib.util.find_spec("mujoco_playground") is None, reason="needs the extra `physics`"
)


def test_without_a_simulator_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax.envs", None)
    with pytest.raises(ImportError, match="extra `physics`"):
        brax_control("ant")


def test_the_policy_sees_only_the_state_of_a_dict_of_observations():
    assert select_state({"privileged_state": 1.0, "state": 2.0}) == 2
    with pytest.raises(ValueError, match="pixels"):
        select_state({"pixels": 1.0})


@needs_physics
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_brax_episode_ends_where_its_own_wrapper_ends_it(lenient, capfd):
    problem = brax_control("inverted_pendulum", backend="spring", hidden=(), episode_length=50)
    assert capfd.readouterr() == ("", "")
    assert [layer["weight"].shape for layer in problem.params["policy"]] == [(4, 1)]
    assert not problem.params["policy"][0]["weight"].any()
    problem.params["policy"][0]["bias"] += 0.2  # The pole then falls.
    fitness, statistics = problem.objective(problem.params, KEY)

    with pytest.warns(UserWarning, match="not actively being maintained"):
        reference = sys.modules["brax.envs"].create("inverted_pendulum", 50, backend="spring")
    state = jax.jit(reference.reset)(jax.random.split(jax.random.split(KEY, 1)[0])[0])
    step, total, observations = jax.jit(reference.step), 0, []
    while not state.done:
        observations.append(state.obs)
        state = step(state, problem.policy(problem.params, state.obs))
        total += state.reward
    assert 1 < fitness == total == statistics.count < 50
    np.testing.assert_allclose(statistics.variance, np.var(observations, axis=0), rtol=1e-2)


@needs_physics
def test_a_deprecated_model_loads_without_output(lenient, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brax_control("halfcheetah", backend="spring")
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@needs_physics
def test_swimmer_traces_its_fluid_forces(lenient):
    problem = brax_control("swimmer", hidden=(), episode_length=5)
    assert jax.eval_shape(problem.validate, problem.params).shape == ()


@needs_physics
def test_playground_repeats_actions_and_truncates_by_its_config():
    overrides = {"action_repeat": 3, "episode_length": 12}
    problem = playground_control("CartpoleBalance", environment_params=overrides, normalize=False)
    renderer = problem.create_renderer()
    episodes = problem.play(problem.params, KEY, 1, renderer.capture_pose)
    assert episodes.length == 4
    assert 9 < episodes.total <= 12
    assert renderer.step_seconds == pytest.approx(0.03)
    pose = jax.tree.map(lambda leaf: leaf[0, 0], episodes.trajectory)
    (frame,) = renderer.draw_frames([pose], 64)
    assert BODY_COLOR in {color for _, color in frame.getcolors()}


@needs_physics
@pytest.mark.parametrize(
    ("create", "name", "options", "message"),
    [
        (brax_control, "Ant", {}, "'Ant' is not one of: ant, "),
        (brax_control, "ant", {"backend": "rigid"}, "backend must be one of"),
        (brax_control, "ant", {"episode_length": 0}, "episode_length"),
        (brax_control, "ant", {"environment_params": {"cost": 1}}, "'cost'.*ctrl_cost_weight"),
        (brax_control, object(), {"backend": "spring"}, "need a name"),
        (playground_control, "Cheetah", {}, "CheetahRun"),
        (playground_control, "CheetahRun", {"environment_params": {"dt": 1}}, '"dt"'),
        (playground_control, "CheetahRun", {"environment_params": {"sim_dt": "a"}}, "sim_dt"),
        (playground_control, "CheetahRun", {"environment_params": {"impl": "warp"}}, "impl"),
    ],
)
def test_invalid_arguments_are_named(create, name, options, message):
    with pytest.raises(ValueError, match=message):
        create(name, **options)
