"""The host objectives of benchmarks.job_queue. Each is minimized, and has an optimum of 0."""

import math

import numpy as np

import jaxevo


def create_tuning_problem(seed):
    """Eight hyperparameters of all kinds. The best rate depends on the batch size and the rule."""
    generator = np.random.default_rng(seed)
    rules, activations = ["sgd", "adam", "lion"], ["relu", "gelu", "tanh", "silu"]
    space = {
        "rate": jaxevo.real(1e-6, 1.0, log=True),
        "decay": jaxevo.real(1e-7, 0.1, log=True),
        "dropout": jaxevo.real(0.0, 0.8),
        "layers": jaxevo.integer(1, 16),
        "batch": jaxevo.integer(3, 10),
        "rule": jaxevo.choice(rules),
        "activation": jaxevo.choice(activations),
        "normalize": jaxevo.binary(),
    }
    rate, decay, dropout = generator.uniform([-4.5, -6, 0.05], [-2, -2, 0.6])
    layers, batch, normalize = generator.integers([2, 4, 0], [15, 10, 2])
    costs = {
        name: cost
        for options in (rules, activations)
        for name, cost in zip(options, generator.permutation(len(options)) / 4, strict=True)
    }

    def compute_loss(x):
        shift = 0.15 * (x["batch"] - batch) + costs[x["rule"]]
        loss = (math.log10(x["rate"]) - rate - shift) ** 2 + 4 * (x["dropout"] - dropout) ** 2
        loss += 0.1 * (math.log10(x["decay"]) - decay) ** 2 + 0.02 * (x["layers"] - layers) ** 2
        loss += 0.05 * (x["batch"] - batch) ** 2 + 0.3 * (x["normalize"] != normalize)
        return loss + costs[x["rule"]] + costs[x["activation"]]

    return space, compute_loss


def create_tour_problem(seed):
    """The excess length of a tour through 16 points on a circle, in random order."""
    angles = np.random.default_rng(seed).permutation(16) * 2 * np.pi / 16
    cities = np.exp(1j * angles)
    shortest = 16 * abs(1 - np.exp(2j * np.pi / 16))

    def compute_excess(tour):
        return abs(cities[tour] - cities[np.roll(tour, 1)]).sum() - shortest

    return jaxevo.permutation(16), compute_excess
