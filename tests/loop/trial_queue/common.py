"""The problems that the tests of `TrialQueue` share, so that they share compiled programs."""

import math

import jax
import numpy as np

import jaxevo

OPTIMUM, START = np.array([1.0, -2.0, 0.5]), np.array([-3.0, 2.0, 1.5])
SPACE = {
    "rate": jaxevo.real(1e-5, 1.0, log=True),
    "depth": jaxevo.integer(1, 12),
    "rule": jaxevo.choice(["sgd", "adam", None]),
    "bias": jaxevo.binary(),
    "name": "run",
}
BOX = {"lower": -5.0, "upper": 5.0}


def compute_sphere(x):
    return float(np.sum((x - OPTIMUM) ** 2))


def compute_loss(x):
    loss = (math.log10(x["rate"]) + 4) ** 2 + 0.1 * (x["depth"] - 3) ** 2
    return loss + (x["rule"] != "adam") + (not x["bias"])


def create_queue(kind="published", **options):
    """A queue and its objective. The first kind compiles fastest."""
    if kind == "typed":
        return jaxevo.TrialQueue(SPACE, **options), compute_loss
    optimizer = jaxevo.published(8, **BOX) if kind == "published" else jaxevo.adaptive(**BOX)
    return jaxevo.TrialQueue(START, optimizer, **options), compute_sphere


def run_jobs(queue, objective, count, worker_count=1, loss_rate=0.0, seed=0):
    """Keep `worker_count` jobs running, and end `count` of them in random order."""
    generator, running = np.random.default_rng(seed), []
    for remaining_count in range(count, 0, -1):
        running += queue.ask(min(worker_count, remaining_count) - len(running))
        trial = running.pop(generator.integers(len(running)))
        if generator.random() >= loss_rate:
            queue.tell(trial, objective(trial.params))
    return queue


def describe_trials(trials):
    """Text that is equal exactly if the trials are."""
    fields = [(x.id, x.params, x.fitness, x.constraints) for x in trials]
    return repr(jax.tree.map(lambda x: np.asarray(x).tolist(), fields))


def count_distinct(trials):
    return len({describe_trials([type(x)(0, x.params)]) for x in trials})
