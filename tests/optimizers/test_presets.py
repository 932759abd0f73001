import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo import problems
from jaxevo.operators import Context, Operator, switch_mutation
from jaxevo.operators.guided import GuidedState


def get_abstract_state(optimizer, genes):
    return jax.eval_shape(lambda: optimizer.init(0, jnp.zeros(genes)))


@pytest.mark.parametrize(
    ("genes", "guide", "is_guided"),
    [(256, None, False), (257, None, True), (2, optax.sgd(0.1), True)],
)
def test_the_mutation_follows_from_the_size_and_the_guide(genes, guide, is_guided):
    states = get_abstract_state(
        jaxevo.adaptive(guide=guide), genes
    ).strategy.internal.operators.mutation
    parts = jax.tree.leaves(states, is_leaf=lambda part: isinstance(part, GuidedState))
    assert any(isinstance(part, GuidedState) for part in parts) == is_guided


def test_a_large_model_costs_a_few_vectors_beside_the_population():
    state = get_abstract_state(jaxevo.adaptive(50, crossing_share=0.2), 10**5)
    internal = state.strategy.internal
    assert (state.population.rows.shape, internal.mutants.shape) == ((50, 10**5), (40,))
    assert sum(leaf.size for leaf in jax.tree.leaves(internal.operators)) < 2.1 * 10**5


def test_the_switch_selects_by_gene_count_and_rescoring():
    def create_adder(amount):
        return Operator(lambda key, rows, state, _: (rows + amount, state + 1), lambda _: 0)

    switch = switch_mutation(
        lambda genes, rescore: rescore and genes > 2, create_adder(1), create_adder(2)
    )
    for genes, rescore, amount, expected in ((3, True, 1, (0, 1)), (3, False, 2, (1, 0))):
        rows, context = np.zeros((4, genes)), Context(None, None, None, None, rescore=rescore)
        children, state = switch.apply(None, rows, switch.init(rows), context)
        assert (children[0, 0], state) == (amount, expected)
        assert switch.move(None, rows, state, context) is rows
    assert switch.init(np.zeros((4, 2))) == (0, ())


def test_the_default_trains_a_bfloat16_network_from_zeros_on_minibatches():
    x = np.random.default_rng(0).normal(size=(100, 64, 40)).astype(np.float32)
    y = (x[..., 0] + x[..., 1] > 0).astype(np.float32)
    params = jax.tree.map(jnp.zeros_like, problems.init_mlp(jax.random.key(0), (40, 8, 1)))

    def loss(params, batch):
        logits = problems.mlp(params, batch[0])[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, batch[1]).mean()

    optimizer, batches = jaxevo.adaptive(dtype=jnp.bfloat16), list(zip(x, y, strict=True))
    result = jaxevo.minimize(loss, params, optimizer, key=0, batches=batches, generations=300)
    assert loss(result.best, (x.reshape(-1, 40), y.ravel())) < 0.3  # Guessing scores 0.69.
