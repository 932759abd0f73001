"""The run directory of a released version opens whole and resumes."""

import numpy as np

import jaxevo
from tests.fixtures.scenarios import convert_to_lists, copy_fixtures


def read_history(directory):
    return np.genfromtxt(directory / "history.csv", delimiter=",", names=True)


def test_run_directory_opens_whole_and_resumes(cli, tmp_path):
    for directory, expected in copy_fixtures("command-line", tmp_path):
        weights, stored = jaxevo.load_weights(directory), read_history(directory)
        np.testing.assert_equal(convert_to_lists(weights), expected["weights"])
        cli("resume", directory, "--generations=20")
        history = read_history(directory)
        assert len(history) == 20
        for column in stored.dtype.names:
            np.testing.assert_array_equal(history[column][: len(stored)], stored[column])
