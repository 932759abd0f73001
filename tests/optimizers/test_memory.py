"""Chunks, bfloat16 populations, and the memory estimate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.operators import gaussian_mutation, keep_offspring
from jaxevo.optimizers import memory


def compute_sphere(params):
    return sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(params))


def make_struct(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def run_generations(optimizer, state, objective, generations):
    def run_step(state, _):
        return optimizer.step(state, objective)[0], None

    return jax.lax.scan(run_step, state, length=generations)[0]


@pytest.mark.parametrize(("chunk_size", "compiled"), [(1, False), (3, True), (50, False)])
def test_chunks_give_the_same_scores_and_are_never_larger(chunk_size, compiled):
    def objective(rows):
        assert len(rows) <= chunk_size
        return (rows**2).sum(1), {"first": rows[:, 0]}

    unchunked, chunked = jaxevo.published(8), jaxevo.published(8, chunk_size=chunk_size)
    state = unchunked.init(0, jnp.ones(3))
    expected = unchunked.step(state, lambda x: (compute_sphere(x), {"first": x[0]}), has_aux=True)

    def run_step(state):
        return chunked.step(state, objective, has_aux=True, batched=True)

    actual = (jax.jit(run_step) if compiled else run_step)(state)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, expected)


def test_steps_far_below_the_spacing_of_bfloat16_still_accumulate():
    def shift_genes(key, genes):
        return genes + 2.0**-12  # a 32nd of the spacing

    optimizer = jaxevo.genetic(8, None, shift_genes, keep_offspring(), dtype=jnp.bfloat16)
    state = run_generations(
        optimizer, optimizer.init_population(0, jnp.ones((8, 500))), compute_sphere, 200
    )
    members = optimizer.population(state)[0]
    assert (state.population.rows.dtype, members.dtype) == (jnp.bfloat16, jnp.float32)
    np.testing.assert_allclose(members.mean() - 1, 100 * 2.0**-12, rtol=0.05)


@pytest.mark.parametrize("mutation", [None, gaussian_mutation(1.0)])
def test_bfloat16_keeps_bounds_that_it_cannot_represent(mutation):
    optimizer = jaxevo.genetic(8, mutation=mutation, dtype=jnp.bfloat16, lower=0.1001, upper=0.3001)
    state = run_generations(optimizer, optimizer.init(0, jnp.ones(40)), compute_sphere, 30)
    candidates, (best, fitness) = optimizer.ask(state)[0], optimizer.best(state)
    assert candidates.min() >= 0.1001
    assert candidates.max() <= 0.3001
    np.testing.assert_allclose(compute_sphere(best), fitness, rtol=1e-6)


def test_other_dtypes_are_rejected():
    with pytest.raises(ValueError, match="dtype"):
        jaxevo.published(dtype=jnp.int8)


@pytest.mark.parametrize(
    ("settings", "member_bytes"),
    [({}, 4e6), ({"dtype": jnp.bfloat16}, 2e6), ({"encoding": jaxevo.low_rank(4)}, 4 * 4000)],
)
def test_the_state_is_one_population_and_a_few_models(settings, member_bytes):
    estimate = jaxevo.estimate_memory(jaxevo.published(128, **settings), make_struct(1000, 1000))
    assert 128 * member_bytes <= estimate.state <= 128 * member_bytes + 5 * 4e6
    assert estimate.working >= 128 * member_bytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The bounds are those of XLA:CPU.")
@pytest.mark.parametrize(
    ("params", "settings", "bytes_per_weight"),
    [
        (make_struct(10**6), {"rescore": True}, 2.4 * 4),
        ([make_struct(500, 200)] * 10, {}, 2.4 * 4),
        (make_struct(10**6), {"dtype": jnp.bfloat16}, 2.5 * 2),
        (make_struct(1000, 1000), {"encoding": jaxevo.low_rank(4)}, 0.4),
    ],
)
def test_the_estimate_is_near_the_compiled_size_and_both_are_small(
    params, settings, bytes_per_weight
):
    optimizer = jaxevo.published(128, **{"rescore": False} | settings)
    compiled = jaxevo.estimate_memory(optimizer, params, compute_sphere).total
    assert compiled <= bytes_per_weight * 128 * 10**6
    assert 0.95 * compiled <= jaxevo.estimate_memory(optimizer, params).total <= 1.6 * compiled


def test_a_run_that_cannot_fit_is_rejected_with_its_size_and_alternatives():
    optimizer, params = jaxevo.published(100_000), np.broadcast_to(np.float32(1), (10**4, 10**4))
    assert not jaxevo.estimate_memory(optimizer, params).fits
    with pytest.raises(MemoryError, match=r"8\d,\d{3}\.\d GB.*population_size=.*low_rank.*mesh"):
        optimizer.init(0, params)


@pytest.mark.parametrize(
    ("membership", "mount", "limits"),
    [
        ("0::/a/b", "/ cgroup2", {"a/b/memory.max": "max", "a/memory.max": 4096}),
        ("0::/a/b", "/ cgroup2", {"a/b/memory.max": 4096, "memory.max": 8192}),
        ("0::/", "/ cgroup2", {"memory.max": 4096, "sibling/memory.max": 1}),
        ("3:cpu:/x\n4:memory:/a/b\n0::/", "/ cgroup", {"a/memory.limit_in_bytes": 4096}),
        ("4:memory:/docker/a", "/docker cgroup", {"a/memory.limit_in_bytes": 4096}),
    ],
)
def test_the_lowest_cgroup_limit_applies(tmp_path, monkeypatch, membership, mount, limits):
    root, filesystem = mount.split()
    mount_line = f"1 1 0:1 {root} {tmp_path} rw - {filesystem} cgroup rw"
    for name, content in ({"cgroup": membership, "mountinfo": mount_line} | limits).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    assert min(memory._read_cgroup_limits()) == 4096
    if jax.default_backend() == "cpu":
        assert jaxevo.estimate_memory(jaxevo.published(8), make_struct(3)).available == 4096


def test_the_estimate_of_pareto_counts_the_copies_of_its_archive(optimized):
    optimizer, params = jaxevo.pareto(("min", "min")), jnp.ones(50_000)
    compiled = jaxevo.estimate_memory(optimizer, params, lambda x: x[:2]).total
    assert jaxevo.estimate_memory(optimizer, params).total == pytest.approx(compiled, rel=0.25)
