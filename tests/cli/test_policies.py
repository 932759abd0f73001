import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxevo
from jaxevo import problems
from jaxevo.cli.saved_policies import load_policy, save_policy
from jaxevo.problems.control import TEST_SEED

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEY = jax.random.key(0)
OBSERVATION = np.float32([0.5, -1.0, 2.0, 3.0])
TINY_RUN = ("--generations", 2, "--set", "name=published", "--set", "population_size=8")

OWN_POLICY = """
import pathlib
import jax
import jax.numpy as jnp

pathlib.Path("executed").touch()
start = {"weight": jnp.ones(5)}
memory = jnp.zeros(())

def policy(params, observation, carry, key):
    return observation @ params["weight"] + carry + jax.random.normal(key), carry + 1
"""


@pytest.mark.parametrize(
    "options", [{}, {"normalize": True}, {"model": "gru", "stochastic": True}], ids=str
)
def test_a_loaded_policy_acts_as_the_task_does(tmp_path, options):
    task = problems.swing_up(**options)
    params = jax.tree.map(lambda leaf: leaf + 0.25, task.params)
    save_policy(tmp_path / "p.safetensors", task, params)
    policy = load_policy(tmp_path / "p.safetensors")
    actual = policy(OBSERVATION, policy.initial_carry, key=KEY)
    expected = task.policy(params, OBSERVATION, task.policy.initial_carry, key=KEY)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), actual, expected)


def test_a_module_is_restored_into_the_given_structure(tmp_path, lenient):
    equinox = pytest.importorskip("equinox")
    trained, untrained = (equinox.nn.MLP(5, 1, 4, 1, key=jax.random.key(x)) for x in (0, 1))
    task = problems.swing_up(policy=lambda model, x: model(x), params=untrained)
    save_policy(tmp_path, task, trained)
    policy = load_policy(tmp_path, policy=lambda model, x: model(x), params=untrained)
    np.testing.assert_allclose(policy(OBSERVATION), task.policy(trained, OBSERVATION), atol=1e-5)


def test_wrong_files_and_arguments_are_named(tmp_path):
    task = problems.swing_up()
    with pytest.raises(FileNotFoundError, match="no policy file"):
        load_policy(tmp_path)
    with pytest.raises(ValueError, match=r"shapes of task\.params"):
        save_policy(tmp_path, task, task.params[:1])
    jaxevo.save_weights(tmp_path / "w.safetensors", task.params)
    with pytest.raises(ValueError, match="without their observation scaling"):
        load_policy(tmp_path / "w.safetensors")
    save_policy(tmp_path, task, task.params)
    with pytest.raises(TypeError, match="built-in policy"):
        load_policy(tmp_path, policy=lambda params, observation: 0.0)


def test_a_swing_up_run_of_the_first_release_loads():
    directory = FIXTURES / "format-1" / "command-line"
    inputs = jnp.array([0.5 / 2.4, -0.5, np.cos(2), 2 * np.sin(2), 1], jnp.float32)
    expected = 10 * np.tanh(problems.mlp(jaxevo.load_weights(directory), inputs, jnp.tanh)[0])
    assert load_policy(directory)(OBSERVATION) == pytest.approx(expected, abs=1e-5)


def test_a_run_with_its_own_recurrent_stochastic_policy_loads_without_running_code(cli):
    Path("own.py").write_text(OWN_POLICY)
    settings = ["policy=own.py:policy", "params=own.py:start", "carry=own.py:memory"]
    settings += ["normalize=true", "episode_length=5", "animation=true"]
    cli("run", "--out", "out", *TINY_RUN, *(x for each in settings for x in ("--set", each)))
    with Image.open("out/animation.gif") as image:
        assert image.n_frames == 5
    Path("executed").unlink()

    def policy(params, observation, carry, key):
        return params["weight"][0] + carry, carry + 1

    weights = jaxevo.load_weights("out")
    for _ in ("from the policy file", "from the config"):
        with pytest.raises(TypeError, match="runs no code"):
            load_policy("out")
        loaded = load_policy("out", policy=policy, carry=jnp.zeros(()))
        assert loaded(OBSERVATION, 2.0, key=KEY) == (weights["policy"]["weight"][0] + 2, 3)
        assert loaded.params["statistics"].count == weights["statistics"].count > 0
        Path("out/policy.safetensors").unlink(missing_ok=True)
    assert not Path("executed").exists()


def test_a_failure_to_draw_loses_nothing(cli, monkeypatch, summary):
    monkeypatch.setattr(Image, "new", None)
    result = cli("run", "--out", "out", *TINY_RUN, "--set", "animation=true")
    assert "animation.gif could not be drawn" in result.stderr
    assert summary("out")["success"]
    assert abs(load_policy("out")(OBSERVATION)) <= 10


def test_an_animation_that_gymnax_cannot_draw_is_refused_before_the_search(cli):
    pytest.importorskip("gymnax")
    result = cli("run", "memory-chain", "--out", "out", "--set", "animation=true", status=1)
    assert "cannot draw MemoryChain" in result.stderr
    assert not Path("out/checkpoints").exists()


def test_the_shipped_gru_solves_memory_chain(cli, summary, optimized):
    pytest.importorskip("gymnax")
    cli("run", "memory-chain", "--out", "out")
    assert summary("out")["test_return"] == 1


@pytest.mark.parametrize("has_policy_file", [True, False])
def test_a_reloaded_catch_policy_scores_as_it_did(cli, summary, monkeypatch, has_policy_file):
    environment, settings = pytest.importorskip("gymnax").make("Catch-bsuite")
    options = ["--set", "environment=Catch-bsuite", "--set", "hidden=[]", "--generations", 100]
    cli("run", "gymnax", "--out", "out", "--set", "name=published", *options)
    with monkeypatch.context() as patch:
        if has_policy_file:
            patch.setitem(sys.modules, "gymnax", None)
        else:  # as the first release wrote a run
            Path("out/policy.safetensors").unlink()
        policy = load_policy("out")

    def run_episode(key):
        def run_step(loop, _):
            *loop, reward, _, _, _ = environment.step(key, loop[1], policy(loop[0]), settings)
            return tuple(loop), reward

        start = environment.reset(jax.random.split(key)[0], settings)
        return jax.lax.scan(run_step, start, length=9)[1].sum()

    totals = jax.vmap(run_episode)(jax.random.split(jax.random.key(TEST_SEED), 256))
    assert totals.mean() == summary("out")["test_return"] > 0


def test_a_brax_run_is_animated_and_loads_without_brax(cli, monkeypatch):
    pytest.importorskip("mujoco")
    settings = [
        "environment=inverted_pendulum",
        "episode_length=5",
        "hidden=[]",
        "environment_params.n_frames=8",
    ]
    options = [x for each in settings for x in ("--set", f"problem.{each}")]
    result = cli("run", "ant", "--out", "out", *TINY_RUN, *options)
    assert "warning" not in result.output
    with Image.open("out/animation.gif") as image:
        assert image.n_frames > 1
    monkeypatch.setitem(sys.modules, "brax.envs", None)
    policy = load_policy("out")
    (layer,), statistics = policy.params["policy"], policy.params["statistics"]
    assert statistics.count > 0
    expected = np.tanh(statistics.normalize(OBSERVATION) @ layer["weight"] + layer["bias"])
    np.testing.assert_allclose(policy(OBSERVATION), expected, atol=1e-5)
