import threading

import jax
import numpy as np
import pytest

from jaxevo.benchmarking.fingerprints import compute_fingerprint
from jaxevo.common.jaxprs import trace_program

SOURCE = """
import dataclasses, functools, jax, numpy as np
RATE, TABLE = 0.5, np.arange(2000.0)

@dataclasses.dataclass
class Search:
    size: int = 3
    def ask(self):
        return helper(self.size)

@functools.cache
def helper(size, power=2):
    return [RATE * x**power for x in TABLE[:size]] or helper(1)

def create(setup):
    return Search()

def objective(x):
    return jax.nn.relu(jax.jit(lambda: 7 * TABLE * jax.pure_callback(create, x, x))())
"""


def compute_fingerprints(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    program = trace_program(namespace["objective"], np.float32(1))
    return compute_fingerprint(namespace["create"]), compute_fingerprint(program)


def test_comments_and_line_numbers_change_nothing():
    assert compute_fingerprints(SOURCE) == compute_fingerprints("# A comment\n\n" + SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.5", "0.25"),
        ("2000.0)", "2000.0) + 1"),
        ("= 3", "= 4"),
        ("=2", "=3"),
        ("RATE *", "RATE +"),
    ],
)
def test_a_change_in_anything_reachable_changes_it(old, new, lenient):
    before, after = compute_fingerprints(SOURCE), compute_fingerprints(SOURCE.replace(old, new))
    assert before[0] != after[0]
    assert before[1] != after[1]


def test_keys_generators_and_resources_are_accepted():
    def create_values(seed):
        return jax.random.key(seed), np.random.default_rng(seed), threading.Lock(), {1, "a"}, np.sin

    assert compute_fingerprint(create_values(0)) == compute_fingerprint(create_values(0))
    assert compute_fingerprint(create_values(0)[1]) != compute_fingerprint(create_values(1)[1])
