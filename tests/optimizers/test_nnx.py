"""Models of flax NNX keep their types through a search, and train under `nnx.Optimizer`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxevo
from jaxevo.common.model_libraries import forbid_state_updates
from tests.models import X, compute_error, evolve_model, get_searched_names

pytestmark = pytest.mark.usefixtures("lenient")


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(2, 3, param_dtype=jnp.bfloat16, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(3, 1, rngs=rngs)
        self.calls = nnx.Variable(jnp.array(7))
        self.empty = nnx.Param(jnp.zeros((0, 3)))
        self.activation = nnx.tanh

    def __call__(self, x):
        return self.last(self.drop(self.activation(self.norm(self.first(x)))))


def test_nnx_model_improves_and_keeps_its_other_variables():
    model = Network(nnx.Rngs(0))
    model.eval()
    best = evolve_model(model, lambda model: compute_error(model(X)))
    assert type(best) is Network
    assert best.calls[...] == 7
    assert best.drop.rngs.key[...] == model.drop.rngs.key[...]
    np.testing.assert_array_equal(best.norm.var[...], 1)


def test_nnx_leaves_have_the_same_names_in_a_model_and_in_its_state():
    model = Network(nnx.Rngs(0))
    model.eval()
    for form in (model, nnx.state(model), nnx.as_pure(nnx.state(model, nnx.Param))):
        assert get_searched_names(form, lambda name: name.startswith("norm")) == [
            "norm/bias",
            "norm/scale",
        ]
        assert get_searched_names(form, lambda name: name.endswith("t/bias")) == [
            "first/bias",
            "last/bias",
        ]


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda rngs: nnx.Dropout(0.1, rngs=rngs),
        lambda rngs: nnx.BatchNorm(2, rngs=rngs),
        lambda rngs: nnx.MultiHeadAttention(1, 2, dropout_rate=0.1, rngs=rngs),
    ],
    ids=["dropout", "batch norm", "attention"],
)
def test_stateful_layer_in_training_mode_is_rejected(create_layer):
    layers = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), create_layer(nnx.Rngs(0)))
    layers.train()
    with pytest.raises(ValueError, match=r"params/model/layers/1 is a .*eval\(\)"):
        jaxevo.published(8).init(0, {"model": layers})
    layers.eval()
    assert "layers/0/kernel" in get_searched_names(layers)


def trace_split_model(model, x, reseed=False):
    graph, state = nnx.split(model)

    def call_model(state):
        with forbid_state_updates(state):
            merged = nnx.merge(graph, state)
            if reseed:
                nnx.reseed(merged, default=1)
            return merged(x)

    jax.eval_shape(call_model, state)


@pytest.mark.parametrize(
    "create_layer",
    [functools.partial(nnx.Dropout, 0.1), functools.partial(nnx.BatchNorm, 2)],
    ids=["dropout", "batch norm"],
)
def test_state_update_is_detected_in_a_split_model(create_layer):
    layer = create_layer(rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"objective updated.*eval\(\)"):
        trace_split_model(layer, X)
    layer.eval()
    trace_split_model(layer, X)


def test_reseeding_and_recurrent_layers_are_not_state_updates():
    trace_split_model(nnx.Dropout(0.1, rngs=nnx.Rngs(0)), X, reseed=True)
    trace_split_model(nnx.RNN(nnx.GRUCell(2, 2, rngs=nnx.Rngs(0))), X[None])


def test_stateless_dropout_is_accepted_in_training_mode():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.0, rngs=rngs), nnx.Dropout(0.5)
    assert get_searched_names(nnx.Sequential(*layers)) == ["layers/0/bias", "layers/0/kernel"]


def create_tied_model():
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    return model


def test_tied_weights_are_searched_once_and_stay_tied():
    optimizer = jaxevo.published(8)
    state = optimizer.init(0, create_tied_model())
    assert state.spec.gene_count == 4 + 2 + 2

    @jax.jit
    def run_generation(state):
        candidates, state = optimizer.ask(state)
        fitness = jax.vmap(lambda model: compute_error(model(X)), [optimizer.in_axes(state)])(
            candidates
        )
        return optimizer.tell(state, candidates, fitness)[0]

    best, best_fitness = optimizer.best(run_generation(state))
    assert best.layers[0].kernel is best.layers[1].kernel
    np.testing.assert_allclose(compute_error(best(X)), best_fitness, rtol=1e-2)
    with pytest.raises(ValueError, match="tied, so mask must select both"):
        get_searched_names(create_tied_model(), lambda name: name.startswith("layers/0"))


def test_as_optax_gives_tied_weights_one_update():
    model, tx = create_tied_model(), jaxevo.as_optax(jaxevo.published(8), 0)
    state = tx.init(model)
    assert state.search.spec.gene_count == 4 + 2 + 2

    @jax.jit
    def update(model, state):
        return tx.update(None, state, model, value_fn=lambda x: x.layers[1].kernel[...].sum())[0]

    first, second = (layer.kernel[...] for layer in update(model, state).layers)
    assert np.any(first != 0)
    np.testing.assert_array_equal(first, second)


def test_as_optax_trains_inside_an_nnx_optimizer():
    model, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), np.eye(2, dtype=np.float32)
    kernel, graph = np.array(model.kernel[...]), nnx.graphdef(model)
    mutation = jaxevo.operators.gaussian_mutation()
    tx = jaxevo.as_optax(jaxevo.genetic(32, mutation=mutation, mask=lambda x: x == "bias"), 0)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    def value_fn(params):
        return jnp.abs(nnx.merge(graph, params)(x).mean() - 3)

    chex.clear_trace_counter()

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def run_step(model, optimizer):
        optimizer.update(model, None, value_fn=value_fn)

    for _ in range(150):
        run_step(model, optimizer)
    assert abs(model(x).mean() - 3) < 0.01
    np.testing.assert_array_equal(model.kernel[...], kernel)
