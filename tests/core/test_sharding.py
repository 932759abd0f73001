"""A search on a mesh is the search on one device, and no device holds all of it."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxevo

GENERATION_COUNT = 4
FLAT = np.linspace(-1, 1, 1024, dtype=np.float32)
UNEVEN = {"kernel": FLAT[:999].reshape(37, 27), "bias": FLAT[:2], "steps": np.int32(3)}


def create_mesh(kind=AxisType.Auto, **axes):
    if math.prod(axes.values()) > jax.device_count():
        pytest.skip("The default backend has too few devices.")
    return jax.make_mesh(tuple(axes.values()), tuple(axes), axis_types=(kind,) * len(axes))


def compute_loss(params, target):
    leaves = [leaf for leaf in jax.tree.leaves(params) if leaf.dtype == jnp.float32]
    return sum(((leaf - target) ** 2).sum() for leaf in leaves)


def is_evenly_sharded(array):
    return all(8 * shard.data.size == array.size for shard in array.addressable_shards)


def run_steps(optimizer, state):
    """Compiled generations, after which the population is still sharded."""

    def run_generations(state, target):
        def run_step(state, _):
            return optimizer.step(state, compute_loss, target)

        return jax.lax.scan(run_step, state, length=GENERATION_COUNT)

    after, reports = jax.jit(run_generations)(state, jnp.float32(0.5))
    assert is_evenly_sharded(state.population.rows)
    assert is_evenly_sharded(after.population.rows)
    return after, reports


def run_ask_and_tell(optimizer, state):
    """The same generations, with the two programs that `run_search` compiles anyway."""
    compute_losses, reports = jax.jit(jax.vmap(compute_loss, (optimizer.in_axes(state), None))), []
    for _ in range(GENERATION_COUNT):
        candidates, state = optimizer.ask(state)
        state, info = optimizer.tell(state, candidates, compute_losses(candidates, 0.5))
        reports.append(info)
    return state, jax.tree.map(lambda *values: np.stack(values), *reports)


def run_search(optimizer, params, run_generations):
    """The candidates after some generations, and then the population, best member and reports."""
    state, reports = run_generations(optimizer, optimizer.init(0, params))
    candidates, asked = optimizer.ask(state)
    told = optimizer.tell(asked, candidates, np.arange(state.candidate_count))[0]
    best = jax.device_get(optimizer.best(state))
    np.testing.assert_allclose(compute_loss(best[0], 0.5), best[1], rtol=1e-5)
    return jax.device_get((candidates, (optimizer.population(told), best, reports)))


@pytest.mark.parametrize(
    ("axes", "kind", "params", "settings"),
    [
        ({"members": 8}, AxisType.Auto, UNEVEN, {"population_size": 13, "lower": -0.9}),
        ({"genes": 8}, AxisType.Explicit, FLAT[:1001], {"population_size": 5, "distance": "best"}),
        ({"members": 2, "genes": 4}, AxisType.Explicit, UNEVEN, {"dtype": jnp.bfloat16}),
    ],
)
def test_a_mesh_changes_nothing_but_rounding(axes, kind, params, settings):
    optimizer, mesh = (
        jaxevo.published(**{"population_size": 16} | settings),
        create_mesh(kind, **axes),
    )
    expected = run_search(optimizer, params, run_ask_and_tell)
    with jax.set_mesh(mesh) if len(axes) > 1 else contextlib.nullcontext():
        actual = run_search(optimizer.replace(mesh=mesh), params, run_steps)
    jax.tree.map(np.testing.assert_array_equal, actual[0], expected[0])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual[1], expected[1])


def test_adaptive_steps_outside_jit_with_an_encoding_on_a_mesh():
    optimizer = jaxevo.adaptive(8, encoding=jaxevo.low_rank(2), rescore=False)
    mesh, reports = create_mesh(AxisType.Explicit, members=8), []
    for each in (optimizer, optimizer.replace(mesh=mesh)):
        state = each.step(each.init(0, UNEVEN), compute_loss, 0.5)[0]
        reports.append(each.step(state, compute_loss, 0.5)[1]["mean_fitness"])
    np.testing.assert_allclose(*reports, rtol=1e-4)


@pytest.mark.parametrize(
    ("preset", "axes"),
    [
        (jaxevo.published, {"members": 2, "genes": 4}),
        (functools.partial(jaxevo.adaptive, crossing_share=0), {"members": 8}),
    ],
)
def test_each_device_has_an_eighth_and_nothing_gathers_the_population(preset, axes, monkeypatch):
    programs, compile_program = [], jax.stages.Lowered.compile

    def record_program(lowered):
        programs.append(compile_program(lowered))
        return programs[-1]

    monkeypatch.setattr(jax.stages.Lowered, "compile", record_program)
    params = {"kernel": np.ones((301, 333), np.float32), "bias": np.ones(2, np.float32)}
    optimizer, element_count = preset(250, rescore=False), 250 * (301 * 333 + 2)
    sharded_bytes, unsharded_bytes = (
        jaxevo.estimate_memory(optimizer.replace(mesh=mesh), params, compute_loss, 0.5).total
        for mesh in (create_mesh(**axes), None)
    )
    assert sharded_bytes <= 1.3 * unsharded_bytes / 8
    program = programs[0].as_text()
    gathered = re.findall(r"\[([\d,]+)\]\S* all-(?:gather|reduce)", program)
    assert max(math.prod(map(int, shape.split(","))) for shape in gathered) < element_count / 100
    assert "all-to-all" in program


def test_a_mesh_with_other_axes_is_rejected():
    with pytest.raises(ValueError, match=r"mesh.*members"):
        jaxevo.published(mesh=create_mesh(batch=8))
