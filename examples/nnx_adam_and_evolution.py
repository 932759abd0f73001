"""One flax NNX training step in which Adam trains the weights and evolution fits a quantizer.

python examples/nnx_adam_and_evolution.py
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxevo


class Model(nnx.Module):
    """An MLP on the input's comparisons with three thresholds, which have no gradient."""

    def __init__(self, rngs):
        self.thresholds = nnx.Param(jnp.array([-0.1, 0.0, 0.1]))
        self.hidden = nnx.Linear(3, 16, rngs=rngs)
        self.output = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        bits = (x[:, None] > self.thresholds[...]).astype(x.dtype)
        return self.output(nnx.tanh(self.hidden(bits)))[:, 0]


def label_params(params):
    return jax.tree.map_with_path(
        lambda path, _: "evolve" if path[0].key == "thresholds" else "adam", params
    )


def main(step_count=500):
    model = Model(nnx.Rngs(0))
    graph = nnx.graphdef(model)
    evolve = jaxevo.as_optax(jaxevo.published(32, lower=-1, upper=1), key=0)
    tx = optax.partition({"adam": optax.adam(0.02), "evolve": evolve}, label_params)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer, index):
        x = jax.random.uniform(jax.random.key(index), (256,), minval=-1)
        y = jnp.sign(x + 0.6) - jnp.sign(x - 0.2) + jnp.sign(x - 0.7)

        def compute_loss(params):
            return jnp.mean((nnx.merge(graph, params)(x) - y) ** 2)

        params = nnx.state(model, nnx.Param)
        loss, grads = jax.value_and_grad(compute_loss)(params)
        optimizer.update(model, grads, value_fn=compute_loss, all_params=params)
        return loss

    losses = [train_step(model, optimizer, index) for index in range(step_count)]
    thresholds = jnp.sort(model.thresholds[...])
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    print(f"thresholds {thresholds}, expected [-0.6 0.2 0.7]")
    return thresholds


if __name__ == "__main__":
    main()
