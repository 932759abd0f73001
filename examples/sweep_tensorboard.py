"""Sweep `p_mutation` over many seeds in one compiled program, and log it to TensorBoard.

python examples/sweep_tensorboard.py && tensorboard --logdir runs/sweep
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tensorboardX import SummaryWriter

import jaxevo

MUTATION_RATES = (0.003, 0.03, 0.3)


def rastrigin(x):
    return jnp.sum(x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x)))


def main(output_directory="runs/sweep", seed_count=16, generations=300):
    def run_search(p_mutation, seed):
        optimizer = jaxevo.published(64, p_mutation=p_mutation, lower=-5, upper=5, rescore=False)
        state = optimizer.init(seed, jnp.full(20, 3.5))
        return jax.lax.scan(lambda s, _: optimizer.step(s, rastrigin), state, length=generations)[1]

    run_sweep = jax.jit(jax.vmap(jax.vmap(run_search, (None, 0)), (0, None)))
    # Each entry of `info` has the shape (rates, seeds, generations).
    info = run_sweep(jnp.array(MUTATION_RATES), jnp.arange(seed_count))
    medians = {name: np.median(values, axis=1) for name, values in info.items()}

    for row, rate in enumerate(MUTATION_RATES):
        with SummaryWriter(str(Path(output_directory, f"p_mutation={rate}"))) as writer:
            for name, curves in medians.items():
                for generation, value in enumerate(curves[row], 1):
                    writer.add_scalar(name, value, generation)
        print(f"p_mutation {rate}: median best fitness {medians['best_fitness'][row, -1]:.3f}")
    return medians


if __name__ == "__main__":
    main()
