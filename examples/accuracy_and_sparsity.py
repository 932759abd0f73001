"""Prune a Fashion-MNIST network, and get the whole trade-off of accuracy and sparsity in one run.

    python examples/accuracy_and_sparsity.py /usr/share/datasets/fashion-mnist

The search sets each unit's pruning threshold, and a gain and a shift that repair its output. The
baseline is magnitude pruning with one threshold, at the same sparsity.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxevo
from jaxevo import problems

SPARSITIES = (0.5, 0.8, 0.9, 0.95, 0.98)


def train_network(task, step_count):
    adam = optax.adam(3e-3)

    def train_step(carry, batch):
        layers, state = carry
        updates, state = adam.update(jax.grad(task.objective)(layers, batch), state)
        return (optax.apply_updates(layers, updates), state), None

    carry, train_step = (task.params, adam.init(task.params)), jax.jit(train_step)
    for index in range(step_count):
        carry, _ = train_step(carry, task.batches[index])
    return carry[0]


def create_settings(layers, threshold):
    """Magnitude pruning. The threshold and each unit's factor and gain are logarithms."""
    names = "factor", "gain", "shift"
    units = [{name: jnp.zeros_like(layer["bias"]) for name in names} for layer in layers]
    return {"threshold": jnp.log(threshold), "units": units}


def prune_layers(layers, settings):
    def prune_layer(layer, unit):
        is_kept = jnp.abs(layer["weight"]) > jnp.exp(settings["threshold"] + unit["factor"])
        weight = is_kept * layer["weight"] * jnp.exp(unit["gain"])
        return {"weight": weight, "bias": layer["bias"] + unit["shift"]}

    return list(map(prune_layer, layers, settings["units"]))


def concatenate_weights(layers):
    return jnp.concatenate([layer["weight"].ravel() for layer in layers])


def main(data_directory, hidden=32, adam_steps=2_000, example_count=2_000, generations=200):
    data = problems.load_dataset(data_directory)
    task = problems.classification(data, hidden=(hidden,))
    layers = train_network(task, adam_steps)
    magnitudes = jnp.abs(concatenate_weights(layers))

    @jax.jit
    def compute_scores(settings, batch):
        pruned = prune_layers(layers, settings)
        return task.accuracy(pruned, batch), jnp.mean(concatenate_weights(pruned) == 0)

    # The archive keeps one score for each model, so all models get the same examples.
    batch = problems.classification(data, batch_size=example_count).batches[0]
    result = jaxevo.minimize(
        compute_scores,
        create_settings(layers, jnp.quantile(magnitudes, 0.8)),
        jaxevo.pareto(["max", "max"], scale={"threshold": 0.5, "units": 0.1}),
        key=0,
        generations=generations,
        args=(batch,),
    )

    rows = []
    print(f"{len(result.scores)} solutions. Dense test accuracy: {task.accuracy(layers):.1%}")
    print("sparsity  evolved  baseline")
    # The solutions are in order of falling accuracy, and so of rising sparsity.
    indices = np.searchsorted(result.scores[:, 1], SPARSITIES).clip(max=len(result.scores) - 1)
    for index in np.unique(indices):
        solution = jax.tree.map(lambda leaf, index=index: leaf[index], result.solutions)
        accuracy, sparsity = compute_scores(solution, data.test)
        baseline = create_settings(layers, jnp.quantile(magnitudes, sparsity))
        rows.append((sparsity, accuracy, compute_scores(baseline, data.test)[0]))
        print("{:8.1%} {:8.1%} {:9.1%}".format(*rows[-1]))
    return np.array(rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
