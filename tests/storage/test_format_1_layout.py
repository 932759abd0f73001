import jax
import numpy as np
import pytest

import jaxevo
from jaxevo.storage.format_1_layout import adapt_to_format_1

VECTOR = np.ones(2, np.float32)


def describe_leaves(state):
    return [[leaf.name, None, leaf.searched] for leaf in state.spec.layout.leaves]


def test_numbers_complex_leaves_and_collections_follow_the_checkpoint():
    params = {"cache": {"k": VECTOR}, "params": {"w": VECTOR, "z": VECTOR * 1j}, "rate": 0.5}
    stored = [["cache/k", None, True], ["params/w", None, True], ["params/z", None, False]]
    optimizer = jaxevo.published(8)
    state = adapt_to_format_1(optimizer.init(0, params), [stored], optimizer)
    assert describe_leaves(state) == stored
    assert state.combine_params(state.decode_rows(state.population.rows[1]))["rate"] == 0.5


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_fixed_elements_are_genes(has_optimizer):
    optimizer = jaxevo.adaptive(12, lower=[0, 1, 0], upper=[2, 1, 2])
    like = {"tx_state": jaxevo.as_optax(optimizer, 0).init(np.ones(3, np.float32))}
    adapted = adapt_to_format_1(like, [[["", None, True]]], optimizer if has_optimizer else None)
    expected = jax.eval_shape(optimizer.replace(lower=[0, 0, 0]).init, 0, np.ones(3, np.float32))
    search = adapted["tx_state"].search
    assert jax.tree.structure(search) == jax.tree.structure(expected)
    assert search.population.rows.shape == (12, 3)
    if has_optimizer:
        assert jax.tree.map(np.shape, search) == jax.tree.map(np.shape, expected)


def test_another_model_or_mask_is_not_adapted():
    optimizer = jaxevo.published(8)
    like = optimizer.init(0, {"extra": np.float32(1), "w": VECTOR})
    for stored in ([["w", None, True]], [["extra", None, False], ["w", None, True]]):
        assert adapt_to_format_1(like, [stored], optimizer) is like
