"""Evolve an equinox policy that steers a point mass to the origin from any position.

python examples/equinox_policy.py
"""

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxevo


def compute_final_distance(policy, key):
    """The final distance from the origin, averaged over the start positions that `key` draws."""

    def step_dynamics(state, _):
        position, velocity = state
        velocity += 0.2 * jax.vmap(policy)(jnp.hstack(state))
        return (position + 0.2 * velocity, velocity), None

    starts = jax.random.normal(key, (16, 2))
    (position, _), _ = jax.lax.scan(step_dynamics, (starts, jnp.zeros_like(starts)), length=30)
    return jnp.linalg.norm(position, axis=1).mean()


def main(generations=500, optimizer=None):
    policy = eqx.nn.MLP(4, 2, 8, 1, jnp.tanh, jnp.tanh, key=jax.random.key(0))
    result = jaxevo.minimize(
        compute_final_distance, policy, optimizer, key=1, generations=generations
    )

    # The result is an eqx.nn.MLP, with the same activation functions as `policy`.
    evaluate_policy = eqx.filter_jit(compute_final_distance)
    initial_distance, final_distance = (
        evaluate_policy(model, jax.random.key(2)) for model in (policy, result.best)
    )
    print(f"distance from unseen starts {initial_distance:.3f} -> {final_distance:.3f}")
    return initial_distance, final_distance


if __name__ == "__main__":
    main()
