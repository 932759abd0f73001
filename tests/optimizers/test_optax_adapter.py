import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest
from flax import serialization

import jaxevo

PARAMS = {"w": np.ones(3, np.float32), "shift": np.float32(0)}
ONLY_W = {"w": True, "shift": False}


def compute_loss(params, offset=0.0):
    return jnp.sum((params["w"] - params["shift"]) ** 2) + offset


def compile_step(tx, **options):
    def step(params, state, offset=0.0):
        updates, state = tx.update(
            None, state, params, value_fn=compute_loss, offset=offset, unknown=1
        )
        return optax.apply_updates(params, updates), state

    return jax.jit(chex.assert_max_traces(step, n=1), **options)


@pytest.fixture(scope="module", params=[None, False], ids=["rescoring", "no rescoring"])
def adapter(request):
    chex.clear_trace_counter()
    optimizer = jaxevo.published(8, mask=ONLY_W, rescore=request.param, lower=-9, upper=9)
    tx = jaxevo.as_optax(optimizer, 0)
    step = compile_step(tx)
    return optimizer, tx, lambda params, state, offset=0.0: step(params, state, offset)


def test_updates_lead_to_the_best_member_of_the_same_search_as_step(adapter):
    optimizer, tx, step = adapter
    params, state, plain = PARAMS, tx.init(PARAMS), optimizer.init(0, PARAMS)
    plain_step = jax.jit(lambda state: optimizer.step(state, compute_loss)[0])
    for _ in range(20):
        (params, state), plain = step(params, state), plain_step(plain)
        chex.assert_trees_all_close(params, optimizer.best(plain)[0], atol=1e-6)
    chex.assert_trees_all_close(optimizer.population(state.search), optimizer.population(plain))
    assert state.search.read_evaluation_count() == (20 * 16 if plain.spec.rescore else 20 * 9)


@pytest.mark.parametrize("after", [0, 1, 5])
def test_changed_params_join_the_population(adapter, after):
    optimizer, tx, step = adapter
    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(after):
        params, state = step(params, state)
    params, state = step({**params, "w": np.full(3, 1e-3, np.float32)}, state)
    np.testing.assert_allclose(params["w"], 1e-3, rtol=1e-6)
    assert np.any(optimizer.population(state.search)[0]["w"] == np.float32(1e-3))


@pytest.mark.parametrize("value", [8.0, 100.0, np.nan])
def test_worse_params_do_not_degrade_the_best_member(adapter, value):
    optimizer, tx, step = adapter
    params, state = step(PARAMS, tx.init(PARAMS))
    before = optimizer.best(state.search)[1]
    params, state = step({**params, "w": np.full(3, value, np.float32)}, state)
    assert optimizer.best(state.search)[1] <= before
    assert np.abs(optimizer.population(state.search)[0]["w"]).max() <= 9


@pytest.mark.parametrize(("shift", "offset"), [(5.0, 0.0), (0.0, 100.0)], ids=["leaf", "argument"])
def test_changed_objective_invalidates_the_scores(adapter, shift, offset):
    optimizer, tx, step = adapter
    params, state = PARAMS, tx.init(PARAMS)
    for _ in range(10):
        params, state = step(params, state)
    params, state = step({**params, "shift": np.float32(shift)}, state, offset)
    assert params["shift"] == shift
    members, fitness = optimizer.population(state.search)
    expected = np.sum((np.asarray(members["w"]) - shift) ** 2, 1) + offset
    np.testing.assert_allclose(fitness, expected, rtol=1e-5)
    np.testing.assert_allclose(
        optimizer.best(state.search)[1], compute_loss(params, offset), rtol=1e-5
    )
    np.testing.assert_allclose(compute_loss(params, offset), expected.min(), rtol=1e-5)


def test_first_in_a_chain_with_everything_donated():
    chex.clear_trace_counter()
    tx = optax.chain(jaxevo.as_optax(jaxevo.adaptive(mask=ONLY_W), 0), optax.scale(0.5))
    params = jax.tree.map(jnp.array, PARAMS)
    state, step = tx.init(params), compile_step(tx, donate_argnums=(0, 1))
    for _ in range(120):
        params, state = step(params, state)
    assert compute_loss(params) < 1e-3


def test_adam_and_evolution_share_a_step_through_partition(lenient):
    def value_fn(params, key):
        noise = 1e-3 * jax.random.normal(key)
        return (params["smooth"] - 2) ** 2 + jnp.abs(jnp.round(params["rough"] - 3)).sum() + noise

    evolution = jaxevo.as_optax(jaxevo.published(16, lower=-5, upper=5), 0)
    labels = {"smooth": "adam", "rough": "evolve"}
    tx = optax.partition({"adam": optax.adam(0.1), "evolve": evolution}, labels)

    def step(carry, _):
        params, state = carry
        grads = jax.grad(value_fn)(params, jax.random.key(0))
        updates, state = tx.update(grads, state, params, value_fn=value_fn, all_params=params)
        return (optax.apply_updates(params, updates), state), None

    params = {"smooth": jnp.zeros(()), "rough": jnp.zeros(2)}
    run_steps = jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), length=300))
    (params, _), _ = run_steps(params)
    assert value_fn(params, jax.random.key(0)) < 0.01


def test_outside_jit_with_leaves_of_every_kind(lenient):
    params = {
        "half": jnp.ones(2, jnp.bfloat16),
        "number": 1.0,
        "count": jnp.array(3),
        "key": jax.random.key(1),
        "function": jnp.square,
    }
    optimizer = jaxevo.published(8, rescore=False, maximize=True)
    tx = jaxevo.as_optax(optimizer, jax.random.PRNGKey(0))
    state, after = tx.init(params), params

    def value_fn(params):
        return -params["function"](params["half"]).sum() - params["number"] ** 2 * params["count"]

    for _ in range(15):
        updates, state = tx.update(None, state, after, value_fn=value_fn)
        after = eqx.apply_updates(after, updates)
    assert value_fn(after) > value_fn(params)
    assert after["half"].dtype == jnp.bfloat16
    assert (after["count"], after["key"], after["function"]) == (3, params["key"], jnp.square)


@pytest.mark.parametrize("option", ["encoding", "mesh"])
def test_changed_params_are_injected_with_an_encoding_or_a_mesh(option):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("genes",))
    options = {"encoding": jaxevo.low_rank(1), "mesh": mesh}
    optimizer = jaxevo.published(8, rescore=False, **{option: options[option]})
    tx, params = jaxevo.as_optax(optimizer, 0), {**PARAMS, "w": np.ones((3, 4), np.float32)}
    chex.clear_trace_counter()
    step = compile_step(tx)
    params, state = step(params, tx.init(params))
    params, state = step(jax.tree.map(np.zeros_like, jax.device_get(params)), state)
    assert compute_loss(jax.device_get(params)) < 1e-9
    assert optimizer.best(state.search)[1] < 1e-9


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_bounds_hold_after_apply_updates(dtype):
    """Each start is so far from its bound that the plain difference rounds across it."""
    lower, upper = np.array([3e-12, -900, 1e-7, 0.25]), np.array([900, -3e-12, 1, 0.25])
    direction = np.array([1, -1, 1, 1], dtype)
    mutation = jaxevo.Operator(
        lambda key, rows, state, context: (
            -1e3 * direction[None, :3].astype(rows.dtype) + rows,
            state,
        )
    )
    tx = jaxevo.as_optax(jaxevo.genetic(4, mutation=mutation, lower=lower, upper=upper, scale=1), 0)
    params = np.array([700, -700, -50, 3], dtype)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(
            None, state, params, value_fn=lambda x: jnp.log(jnp.abs(x).astype(float)).sum()
        )
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(8):
        params, state = step(params, state)
        values = np.asarray(params).astype(float)
        assert np.all((lower <= values) & (values <= upper))
    np.testing.assert_allclose(values, [3e-12, -3e-12, 1e-7, 0.25], rtol=0.02)


@pytest.mark.parametrize("transform", [eqx.filter_jit, jax.jit])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_settings_of_an_equinox_module_are_not_searched(lenient, transform, is_filtered):
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.25), eqx.nn.Linear(2, 1, key=jax.random.key(0))])
    tx = jaxevo.as_optax(jaxevo.published(4), 0)
    state = jax.eval_shape(
        lambda: tx.init(eqx.filter(model, eqx.is_array) if is_filtered else model)
    )
    assert (
        state.search.spec.gene_count == jax.eval_shape(tx.init, model).search.spec.gene_count == 3
    )
    if is_filtered and transform is jax.jit:
        model = eqx.filter(model, eqx.is_array)

    def update(model, state):
        updates, _ = tx.update(None, state, model, value_fn=lambda x: x.layers[1].bias.sum())
        return eqx.apply_updates(model, updates)

    updated = eqx.filter_eval_shape(transform(update), model, state)
    if transform is eqx.filter_jit:
        assert updated.layers[0] == model.layers[0]


def test_state_round_trips_through_flax_and_orbax(adapter, tmp_path):
    _, tx, step = adapter
    params, state = step(PARAMS, like := tx.init(PARAMS))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", like)
    from_flax = serialization.from_bytes(like, serialization.to_bytes(state))
    for restored in (from_flax, jax.device_get(from_orbax)):
        chex.assert_trees_all_equal(restored, state)
    chex.assert_trees_all_equal(step(params, from_flax), step(params, state))


@pytest.mark.parametrize("size", [3, 300])
def test_adaptive_state_has_no_empty_array_which_orbax_rejects(size):
    state = jax.eval_shape(jaxevo.as_optax(jaxevo.adaptive(), 0).init, np.ones(size, np.float32))
    assert all(leaf.size for leaf in jax.tree.leaves(state))


def test_map_params_maps_only_the_other_transformations(lenient):
    tx = optax.chain(jaxevo.as_optax(jaxevo.published(8), 0), optax.trace(0.5))
    state = jax.eval_shape(tx.init, PARAMS)
    labels = optax.tree.map_params(
        tx, lambda _, name: name, state, {"w": "w", "shift": "s"}, transform_non_params=np.ndim
    )
    assert labels[1].trace == {"w": "w", "shift": "s"}
    assert labels[0] == jax.tree.map(np.ndim, state[0])
    unused = optax.chain(jaxevo.as_optax(jaxevo.published(8), 0), optax.trace(0.5))
    assert optax.tree.map_params(unused, lambda leaf: leaf, state) == state


def create_transformation(p_mutation=0.2):
    return jaxevo.as_optax(jaxevo.published(8, p_mutation=p_mutation, upper=2), 0)


@pytest.mark.parametrize(
    "tx",
    [
        optax.MultiSteps(create_transformation(), 2),
        optax.inject_hyperparams(create_transformation)(p_mutation=optax.constant_schedule(0.3)),
        optax.apply_if_finite(create_transformation(), 3),
        optax.masked(create_transformation(), {"w": True, "shift": True}),
        optax.conditionally_mask(create_transformation(), lambda step: step % 2 == 0),
    ],
    ids=["MultiSteps", "inject_hyperparams", "apply_if_finite", "masked", "conditionally_mask"],
)
def test_state_is_a_valid_carry_inside_optax_wrappers(lenient, tx):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(params, state, params, value_fn=compute_loss)
        return (optax.apply_updates(params, updates), state), None

    jax.eval_shape(lambda params: jax.lax.scan(step, (params, tx.init(params)), length=2), PARAMS)


def test_invalid_calls_are_rejected(adapter):
    _, tx, _ = adapter
    state = tx.init(PARAMS)
    with pytest.raises(TypeError, match="value_fn"):
        tx.update(None, state, PARAMS)
    with pytest.raises(TypeError, match="needs params"):
        tx.update(None, state, value_fn=compute_loss)
    with pytest.raises(ValueError, match=r"w must have shape \(3,\)"):
        tx.update(None, state, {**PARAMS, "w": np.ones(4, np.float32)}, value_fn=compute_loss)
    with pytest.raises(TypeError, match="cannot hold an update"):
        tx.init(np.arange(3))
    with pytest.raises(TypeError, match="optimizer"):
        jaxevo.as_optax(jaxevo.published, 0)
