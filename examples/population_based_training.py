"""Evolve the hyperparameters of 16 vmapped optax runs while they train, beside random search.

Each method trains 16 networks for the same number of steps, from the same 16 sampled settings and
on the same batches. It chooses its result by validation loss, and is scored on a test set.
Evolution can discover a learning rate schedule, so random search also runs with cosine decay.

python examples/population_based_training.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxevo
from jaxevo import operators, problems

RUN_COUNT = 16  # half of them parents, and half children
LAYER_SIZES, BATCH_SIZE, LABEL_NOISE = (8, 32, 1), 16, 0.3
# Each hyperparameter is searched as a logarithm to base 10.
LOWER = {"learning_rate": -4.0, "weight_decay": -4.0, "one_minus_b1": -2.0}
UPPER = {"learning_rate": 0.0, "weight_decay": 0.0, "one_minus_b1": 0.0}


def sample_data(key, count, noise):
    key_inputs, key_noise = jax.random.split(key)
    x = jax.random.normal(key_inputs, (count, LAYER_SIZES[0]))
    y = jnp.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + jnp.abs(x[:, 3])
    return x, y + noise * jax.random.normal(key_noise, y.shape)


def compute_loss(weights, data):
    return jnp.mean((problems.mlp(weights, data[0])[:, 0] - data[1]) ** 2)


def create_adamw(settings, decay=1.0):
    values = {name: 10**value for name, value in settings.items()}
    return optax.adamw(
        decay * values["learning_rate"],
        1 - values["one_minus_b1"],
        weight_decay=values["weight_decay"],
    )


def create_run(key):
    """A network and its optax state."""
    weights = problems.init_mlp(key, LAYER_SIZES)
    return weights, create_adamw(LOWER).init(weights)


def train_run(settings, run, batch_keys, schedule=lambda step: 1.0):
    def apply_batch(run, inputs):
        (weights, adamw_state), (step, key) = run, inputs
        grads = jax.grad(compute_loss)(weights, sample_data(key, BATCH_SIZE, LABEL_NOISE))
        adamw = create_adamw(settings, schedule(step))
        updates, adamw_state = adamw.update(grads, adamw_state, weights)
        return (optax.apply_updates(weights, updates), adamw_state), None

    return jax.lax.scan(apply_batch, run, (jnp.arange(len(batch_keys)), batch_keys))[0]


def train_runs(settings, runs, *args):
    return jax.vmap(lambda *row: train_run(*row, *args))(settings, runs)


compute_losses = jax.vmap(lambda run, data: compute_loss(run[0], data), (0, None))


def take_rows(tree, indices):
    return jax.tree.map(lambda rows: rows[indices], tree)


def train_with_evolution(key, settings, runs, batch_keys, validation):
    """The first round keeps the better half of the runs. Then each parent trains beside a child."""
    size = RUN_COUNT // 2
    optimizer = jaxevo.genetic(
        size,
        mutation=operators.gaussian_mutation(0.3),
        selection=operators.truncation(),
        crossing_share=0.0,
        lower=LOWER,
        upper=UPPER,
    )

    def run_round(carry, keys):
        state, runs = carry
        candidates, state = optimizer.ask(state)  # the parents, and then child i of each parent i
        runs = train_runs(candidates, take_rows(runs, jnp.arange(RUN_COUNT) % size), keys)
        losses = compute_losses(runs, validation)
        state, info = optimizer.tell(state, candidates, losses, lineage=True)
        return (state, take_rows(runs, info["candidate_indices"])), None

    runs = train_runs(settings, runs, batch_keys[0])
    kept = jnp.argsort(compute_losses(runs, validation))[:size]
    carry = optimizer.init_population(key, take_rows(settings, kept)), take_rows(runs, kept)
    return jax.lax.scan(run_round, carry, batch_keys[1:])[0][1]


def main(seed_count=10, round_count=30, steps_per_round=100):
    @jax.jit
    def compare_methods(seed):
        keys = iter(jax.random.split(jax.random.key(seed), 5 + len(LOWER)))
        settings = {
            name: jax.random.uniform(next(keys), RUN_COUNT, minval=LOWER[name], maxval=UPPER[name])
            for name in LOWER
        }
        runs = jax.vmap(create_run)(jax.random.split(next(keys), RUN_COUNT))
        batch_keys = jax.random.split(next(keys), (round_count, steps_per_round))
        validation, test = (
            sample_data(next(keys), 512, LABEL_NOISE),
            sample_data(next(keys), 4096, 0),
        )
        cosine = optax.cosine_decay_schedule(1.0, batch_keys.size)
        results = {
            "evolution": train_with_evolution(next(keys), settings, runs, batch_keys, validation),
            "random search": train_runs(settings, runs, batch_keys.ravel()),
            "random search with cosine decay": train_runs(
                settings, runs, batch_keys.ravel(), cosine
            ),
        }
        return {
            name: compute_losses(runs, test)[jnp.nanargmin(compute_losses(runs, validation))]
            for name, runs in results.items()
        }

    losses = jax.tree.map(lambda *each: np.array(each), *map(compare_methods, range(seed_count)))
    for name, each in losses.items():
        print(
            f"{name}: median test loss {np.median(each):.4f} ({each.min():.4f} to {each.max():.4f})"
        )
        if name != "evolution":
            win_count = np.sum(losses["evolution"] < each)
            print(f"  evolution is better for {win_count} of {seed_count} seeds")
    return losses


if __name__ == "__main__":
    main()
