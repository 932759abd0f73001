"""Guided and mirrored search on Fashion-MNIST networks: which one `adaptive` should run.

    python -m benchmarks.default_search [untrained trained large_population]

Both have batches of 64, and by default 32 members and 12,800 evaluations. Seconds are CPU time.
"""

import functools
import time

import jax
import optax

import jaxevo
from benchmarks.networks import DATA_DIRECTORY
from benchmarks.timing import print_chosen_tables
from jaxevo import problems

SEARCHES = {
    "Guided": functools.partial(jaxevo.adaptive, crossing_share=0),
    "Mirrored": jaxevo.mirrored,
}


def train_with_adam(problem, step_count=1500):
    adam = optax.adam(1e-3)

    @jax.jit
    def run_step(params, state, batch):
        updates, state = adam.update(jax.grad(problem.objective)(params, batch), state)
        return optax.apply_updates(params, updates), state

    carry = problem.params, adam.init(problem.params)
    for index in range(step_count):
        carry = run_step(*carry, problem.batches[index % len(problem.batches)])
    return carry[0]


def compare_searches(
    hidden, create_start=lambda problem: problem.params, size=32, evaluations=12_800
):
    dataset = problems.load_dataset(DATA_DIRECTORY)
    problem = problems.classification(dataset, hidden=hidden, batch_size=64, seed=7)
    start = create_start(problem)
    row = {
        "Weights": f"{sum(leaf.size for leaf in jax.tree.leaves(start)):,}",
        "Start, %": f"{100 * problem.accuracy(start):.1f}",
    }
    for name, create_optimizer in SEARCHES.items():
        optimizer, started = create_optimizer(size), time.process_time()
        result = jaxevo.minimize(
            problem.objective,
            start,
            optimizer,
            key=7,
            batches=problem.batches,
            evaluations=evaluations,
        )
        row[f"{name}, s"] = round(time.process_time() - started)
        row[f"{name}, %"] = f"{100 * problem.accuracy(result.best):.1f}"
    return row


def untrained():
    return map(compare_searches, [(32,), (256,), (1024, 256)])


def trained():
    return map(functools.partial(compare_searches, create_start=train_with_adam), [(32,), (256,)])


def large_population():
    """256 members and 38,400 evaluations."""
    yield compare_searches((256,), size=256, evaluations=38_400)


if __name__ == "__main__":
    print_chosen_tables(__doc__, untrained, trained, large_population)
