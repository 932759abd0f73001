"""Disable each part of `adaptive`, on a small network, and time one large generation.

python -m benchmarks.networks_ablation [--seeds 5] [--speed]
"""

import argparse
import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp

import jaxevo
from benchmarks import timing
from benchmarks.networks import DATA_DIRECTORY, create_classification_task
from benchmarks.networks_peers import run_jaxevo, summary
from benchmarks.timing import replace_operators
from jaxevo import operators, problems
from jaxevo.distributions import gradient_estimation, guided_search
from jaxevo.distributions.hyperparameters import GUIDED
from jaxevo.operators import noise

BATCH_SIZE, EVALUATIONS, HIDDEN = 64, 12_800, (8,)


def override_config(module, **changes):
    """Return a patch of the `GuidedConfig` that one module of jaxevo reads."""
    return mock.patch.object(module, "GUIDED", dataclasses.replace(GUIDED, **changes))


def create_variants():
    """Return an optimizer for each name, and a context manager that overrides its constants."""
    default, unchanged = jaxevo.adaptive(), contextlib.nullcontext()
    patches = {
        "adaptive": unchanged,
        "no gradient step": override_config(guided_search, momentum_gain=0.0, momentum=0.0),
        "no annealing by the budget": mock.patch.object(noise, "_MIN_REMAINING_FRACTION", 1.0),
        "no block scales": override_config(gradient_estimation, block_rate=0.0),
        "no momentum": override_config(guided_search, momentum_gain=1.0, momentum=0.0),
    }
    optimizers = {
        "truncation for Algorithm 6": replace_operators(default, selection=operators.truncation()),
        "no crossover": jaxevo.adaptive(p_crossover=0),
        "half of the members cross": jaxevo.adaptive(crossing_share=0.5),
        "published": jaxevo.published(64),
    }
    variants = {name: (default, patch) for name, patch in patches.items()}
    return variants | {name: (optimizer, unchanged) for name, optimizer in optimizers.items()}


def measure_accuracies(task, seeds):
    for name, (optimizer, patch) in create_variants().items():
        jax.clear_caches()  # A compiled program would keep the old constants.
        with patch:
            scores = [100 * task.test(run_jaxevo(task, seed, optimizer)) for seed in range(seeds)]
        yield {"Variant": name, "Test accuracy, %": summary(scores, ".1f")}


def measure_speed(size=256, genes=65_536, generations=6):
    optimizer = jaxevo.adaptive(size, rescore=False)
    runs = {
        "adaptive": timing.compile_optimizer_scan(optimizer, jnp.ones(genes), generations),
        "SimpleGA": timing.compile_simple_ga_scan(size, genes, generations),
    }
    for name, seconds in timing.measure_median_seconds(runs, 3).items():
        yield {
            f"{size} × {genes:,}": name,
            "ns a gene": 1e9 * seconds / (size * genes),
            "populations": runs[name].peak_bytes / (4 * size * genes),
        }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data", default=DATA_DIRECTORY)
    parser.add_argument("--speed", action="store_true", help="time a generation instead")
    options = parser.parse_args(arguments)
    print(timing.describe_machine(), end="\n\n")
    if options.speed:
        return timing.print_table(measure_speed())
    dataset = problems.load_dataset(options.data)
    task = create_classification_task(dataset, "mlp", BATCH_SIZE, EVALUATIONS, hidden=HIDDEN)
    return timing.print_table(measure_accuracies(task, options.seeds))


if __name__ == "__main__":
    main()
