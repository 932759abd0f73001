"""Problems that the loop's tests share, so that each is compiled once."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo

SIZE = 8
OPTIMIZER = jaxevo.published(SIZE)
START = np.ones(3, np.float32)
CENTRE = np.array([-1, -0.5, 0], np.float32)
BATCHES = list(np.random.default_rng(0).normal(-1, 0.3, (7, 4, 3)).astype(np.float32))


def distance(x, centre):
    return ((x - centre) ** 2).sum()


def noisy(x, batch, weight, key):
    return weight * distance(x, batch.mean(0)) + 0.3 * jax.random.normal(key) * jnp.sin(9 * x[0])


def validate_distance(x):
    return distance(np.asarray(x), CENTRE)


def run_fixed(objective=distance, params=START, optimizer=OPTIMIZER, **options):
    return jaxevo.minimize(objective, params, optimizer, **{"key": 0, "args": (CENTRE,), **options})


def run_noisy(**options):
    return run_fixed(noisy, **{"batches": BATCHES, "args": (np.float32(1),), **options})


def get_snapshot(result):
    """All of a result that a repeated run must match bit for bit."""
    arrays = jax.tree.leaves((result.best, result.history, result.state))
    numbers = result.fitness, result.validation, result.generations, result.evaluations
    return repr(numbers), [np.asarray(array).tobytes() for array in arrays]


@contextlib.contextmanager
def record_compilations():
    """A list that gains an entry for each program that is compiled."""
    seen = []

    def record_event(event, duration, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
