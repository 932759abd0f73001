"""What a released version stored opens whole, resumes, and refuses another optimizer."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxevo
from jaxevo import operators
from jaxevo.storage.checkpoint import FORMAT_VERSION, OPTIONAL_COUNTERS, name_arrays
from tests.fixtures import scenarios
from tests.fixtures.scenarios import GENERATION_COUNT, copy_fixtures

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("lenient"),
]


def replace_selection(optimizer):
    changed = optimizer.strategy.operators._replace(selection=operators.truncation())
    return optimizer.replace(strategy=dataclasses.replace(optimizer.strategy, operators=changed))


@pytest.mark.parametrize("name", scenarios.RUNS)
def test_stored_run_opens_whole_and_resumes(name, tmp_path):
    for directory, expected in copy_fixtures(name, tmp_path):
        check_stored_run(name, directory, expected)


def check_stored_run(name, directory, expected):
    scenario = scenarios.RUNS[name]
    with pytest.raises(ValueError, match="selection"):
        scenario.run(directory, optimizer=replace_selection(scenario.create_optimizer()))

    stored = scenario.run(directory)
    actual = scenarios.summarize_result(scenario, stored)
    np.testing.assert_equal(
        {key: actual["history"][key] for key in expected["history"]}, expected["history"]
    )
    for part in ("population", "best"):
        for actual_array, expected_array in zip(actual[part], expected[part], strict=True):
            # A matrix product decodes a low-rank member, and its rounding depends on the device.
            tolerance = 1e-6 if name == "low-rank" else 0
            np.testing.assert_allclose(actual_array, expected_array, rtol=0, atol=tolerance)

    generation_count = 20 * GENERATION_COUNT
    extended = scenario.run(directory, generation_count)
    assert extended.history["generation"].tolist() == list(range(1, generation_count + 1))
    losses = extended.history["best_fitness"] * (-1 if scenario.maximize else 1)
    assert losses[-GENERATION_COUNT:].mean() < losses[:GENERATION_COUNT].mean()


@pytest.mark.parametrize("name", scenarios.LOOPS)
def test_saved_state_opens_whole_and_continues(name, tmp_path):
    scenario = scenarios.LOOPS[name]

    @jax.jit
    def continue_loop(state):
        return jax.lax.fori_loop(0, 200, lambda _, state: scenario.advance_state(state), state)

    for directory, expected in copy_fixtures(name, tmp_path):
        check_saved_state(scenario, directory, expected, continue_loop)


def check_saved_state(scenario, directory, expected, continue_loop):
    like = scenario.create_state()
    with pytest.raises(ValueError, match="selection"):
        jaxevo.load(directory, like, replace_selection(scenario.optimizer))

    state = jaxevo.load(directory, like, scenario.optimizer)
    population = scenario.get_population(state)
    np.testing.assert_equal(scenarios.convert_to_lists(population), expected["population"])

    state = continue_loop(state)
    assert np.all(scenario.get_population(state)[1].min(-1) < population[1].min(-1))


@pytest.mark.parametrize("name", ["adaptive", "adam-guide", "low-rank", "equal-bounds", "nested"])
def test_array_names_are_those_of_the_current_format(name):
    """A renamed field changes the format, which then needs a new number and a migration."""
    scenario = scenarios.RUNS[name]
    state = jax.eval_shape(lambda: scenario.create_optimizer().init(0, scenario.params))
    path = next(scenarios.FORMAT_DIRECTORIES[-1].glob(f"{name}/*/checkpoint.json"))
    manifest = json.loads(path.read_text(encoding="utf-8"))
    stored = [array[0] for array in manifest["arrays"] if array[0].startswith("state/")]
    assert manifest["format"] == FORMAT_VERSION
    assert [x for x in name_arrays({"state": state}) if not x.endswith(OPTIONAL_COUNTERS)] == stored
