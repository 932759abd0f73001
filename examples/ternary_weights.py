"""Train a Fashion-MNIST network with Adam, make its weights ternary, and evolve it on accuracy.

    python examples/ternary_weights.py /usr/share/datasets/fashion-mnist

Each unit keeps the weights -scale, 0 and +scale. Neither the threshold between them nor the
accuracy has a gradient.
"""

import sys

import jax
import jax.numpy as jnp
import optax

import jaxevo
from jaxevo import problems

OPTIMIZER = jaxevo.adaptive(scale=0.1)


def train_with_adam(task, step_count):
    adam = optax.adam(optax.cosine_decay_schedule(3e-3, step_count))

    @jax.jit
    def train_step(layers, state, batch):
        updates, state = adam.update(jax.grad(task.objective)(layers, batch), state)
        return optax.apply_updates(layers, updates), state

    layers, state = task.params, adam.init(task.params)
    for index in range(step_count):
        layers, state = train_step(layers, state, task.batches[index])
    return layers


@jax.jit
def compute_initial_settings(layer):
    """The rule of Li, Zhang and Liu's ternary weight networks, as logarithms, for each unit."""
    magnitude = jnp.abs(layer["weight"])
    threshold = 0.7 * magnitude.mean(0)
    scale = magnitude.mean(0, where=magnitude > threshold)
    return {"threshold": jnp.log(threshold), "scale": jnp.log(scale)}


def quantize_layers(layers, settings):
    def quantize_layer(layer, layer_settings):
        is_kept = jnp.abs(layer["weight"]) > jnp.exp(layer_settings["threshold"])
        scale = jnp.exp(layer_settings["scale"])
        return {**layer, "weight": is_kept * jnp.sign(layer["weight"]) * scale}

    return list(map(quantize_layer, layers, settings))


def main(data_directory, hidden=64, adam_steps=2_000, generations=100, optimizer=OPTIMIZER):
    data = problems.load_dataset(data_directory)
    task = problems.classification(data, hidden=(hidden,))
    layers = train_with_adam(task, adam_steps)
    settings = [compute_initial_settings(layer) for layer in layers]

    @jax.jit
    def compute_accuracy(settings, batch):
        return task.accuracy(quantize_layers(layers, settings), batch)

    result = jaxevo.maximize(
        compute_accuracy,
        settings,
        optimizer,
        key=0,
        generations=generations,
        batches=problems.classification(data, batch_size=1_000).batches,
        validate=lambda settings: compute_accuracy(settings, data.validation),
    )
    accuracies = {
        "float": task.accuracy(layers),
        "ternary": compute_accuracy(settings, data.test),
        "evolved": compute_accuracy(result.best, data.test),
    }
    for name, value in accuracies.items():
        print(f"{name:8} test accuracy {value:.2%}")
    return accuracies


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
