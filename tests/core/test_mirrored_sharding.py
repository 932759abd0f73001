"""On a mesh, a mirrored search exchanges no weights, and a sharded model stays sharded."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxevo
from tests.core.test_sharding import create_mesh

SIZE = 7  # No device count divides it.
_generator = np.random.default_rng(0)
X = _generator.normal(size=(1, 64)).astype(np.float32)
MODEL = {
    "bias": np.full(64, 0.1, np.float32),
    "first": _generator.normal(size=(64, 64)).astype(np.float32),
    "frozen": np.eye(64, dtype=np.float32),
    "second": _generator.normal(size=(64, 64)).astype(jnp.bfloat16),
}
create_optimizer = functools.partial(
    jaxevo.mirrored,
    SIZE,
    guide=optax.sgd(0.01, momentum=0.5),
    mask=lambda name: name != "frozen",
    rescore=False,
)


def compute_loss(model):
    hidden = jnp.tanh(X @ model["frozen"] @ model["first"] / 8 + model["bias"][None])
    # With Explicit axes, a product over a sharded axis must specify the result's sharding.
    sharding = jax.typeof(hidden).sharding if any(jax.typeof(hidden).sharding.spec) else None
    return jnp.mean(
        jnp.dot(hidden, model["second"].astype(jnp.float32), out_sharding=sharding) ** 2
    )


def run_search(model, mesh=None, generations=4, **options):
    optimizer = create_optimizer(mesh=mesh)
    return jaxevo.minimize(
        compute_loss, model, optimizer, key=0, generations=generations, **options
    )


@functools.cache
def get_expected_scores():
    return run_search(MODEL).history["mean_fitness"]


def shard_model(mesh, axis):
    specs = {"bias": (axis,), "first": (None, axis), "frozen": (None, axis), "second": (axis,)}
    shardings = {name: NamedSharding(mesh, PartitionSpec(*spec)) for name, spec in specs.items()}
    return jax.device_put(MODEL, shardings)


def get_collective_sizes(state, mesh):
    """The number of elements of each array that a collective of a generation returns."""
    step = jax.jit(lambda state: create_optimizer(mesh=mesh).step(state, compute_loss))
    text = step.lower(state).compile().as_text()
    types = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(types))
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


def get_shard_sizes(tree):
    matrices = [x for x in jax.tree.leaves(tree) if x.shape == (64, 64)]
    return {shard.data.size for x in matrices for shard in x.addressable_shards}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_devices_exchange_only_scores(kind):
    mesh = create_mesh(kind, members=2, genes=2)
    result = run_search(MODEL, mesh)
    np.testing.assert_allclose(result.history["mean_fitness"], get_expected_scores(), rtol=1e-3)
    assert 0 < max(get_collective_sizes(result.state, mesh)) <= 3 * (SIZE + 1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("axes", [("data", "model"), ("members", "genes")])
def test_sharded_model_stays_sharded(kind, axes, tmp_path):
    own_mesh = create_mesh(kind, **dict.fromkeys(axes, 2))
    model, mesh = shard_model(own_mesh, axes[1]), own_mesh if "members" in axes else None
    first = run_search(model, mesh, 2, checkpoint_dir=tmp_path)
    result = run_search(model, mesh, checkpoint_dir=tmp_path)
    np.testing.assert_allclose(result.history["mean_fitness"], get_expected_scores(), rtol=1e-3)
    continued = run_search(model, mesh, 2, state=first.state)
    assert get_shard_sizes([(x.state, x.best) for x in (first, result, continued)]) == {64 * 32}
    assert jax.tree.map(jax.typeof, result.best) == jax.tree.map(jax.typeof, model)
    assert max(get_collective_sizes(result.state, mesh)) < 64 * 32


def test_explicit_lookup_takes_sharded_indices():
    mesh = create_mesh(AxisType.Explicit, data=2, model=2)
    by_data, by_model = (NamedSharding(mesh, PartitionSpec(axis)) for axis in mesh.axis_names)

    def sum_rows(table, tokens):
        return table.at[tokens].get(out_sharding=by_data).sum()

    arrays = jax.device_put((MODEL["first"], np.arange(4)), (by_model, by_data))
    assert not jaxevo.find_materialized_leaves(jaxevo.mirrored(), arrays[0], sum_rows, arrays[1])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_ask_and_tell_keep_the_sharding(kind):
    optimizer = create_optimizer()
    candidates, state = optimizer.ask(optimizer.init(0, shard_model(create_mesh(kind, x=2), "x")))
    assert candidates["first"].addressable_data(0).shape == (SIZE, 64, 32)
    state, _ = optimizer.tell(state, jax.tree.map(jnp.copy, candidates), np.arange(SIZE))
    assert get_shard_sizes(state) == {64 * 32}


def test_as_optax_keeps_the_sharding():
    model = shard_model(create_mesh(model=2), "model")
    transformation = jaxevo.as_optax(create_optimizer(), 0)
    update = jax.jit(functools.partial(transformation.update, None, value_fn=compute_loss))
    updates, state = update(transformation.init(model), model)
    assert get_shard_sizes((optax.apply_updates(model, updates), state)) == {64 * 32}


def test_memory_is_that_of_one_shard():
    models = MODEL, shard_model(create_mesh(model=4), "model")
    whole, sharded = (jaxevo.estimate_memory(create_optimizer(), x).state for x in models)
    assert sharded == pytest.approx(whole / 4, rel=0.1)


def test_model_on_another_mesh_is_refused():
    model = shard_model(create_mesh(model=2), "model")
    with pytest.raises(ValueError, match="params is sharded over"):
        create_optimizer(mesh=create_mesh(members=2)).init(0, model)
