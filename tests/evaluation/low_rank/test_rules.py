import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.evaluation.low_rank.comparison import (
    MEMBER_COUNT,
    assert_matches_dense,
    get_output_shapes,
    sample_members,
    sample_normal,
    walk_equations,
)

RANKS_AND_SPLITS = [(1, 2), (3, 1)]


def multiply_rows(w):
    """A product that depends on every element of `w`, and on its position."""
    return w @ sample_normal(w.shape[-1])


@pytest.mark.parametrize("seed", range(8))
def test_random_einsums(seed):
    rng, sizes = np.random.default_rng(seed), dict(zip("abcdxy", (3, 4, 5, 7, 2, 1), strict=True))
    weight = "".join(rng.permutation([*"abcd"])[: rng.integers(2, 5)])
    shared = [*rng.permutation([*weight])[: rng.integers(1, len(weight))]]
    other = "".join(rng.permutation([*shared, *"xy"]))
    output = "".join(rng.permutation(sorted({*weight, *other} - {*shared[: rng.integers(1, 3)]})))
    rank, split = 1 + seed % 2 * 5, rng.integers(1, len(weight))
    members = sample_members(tuple(sizes[k] for k in weight), rank, split)

    def compute_products(arrays, x):
        w = arrays[0]
        return jnp.einsum(f"{weight},{other}->{output}", w, x), jnp.einsum(
            f"{other},{weight}->{output}", x, w
        )

    assert_matches_dense(compute_products, [members], sample_normal(*(sizes[k] for k in other)))


@pytest.mark.parametrize(("rank", "split"), RANKS_AND_SPLITS)
def test_views_stay_factored(rank, split):
    replicated = NamedSharding(Mesh(jax.devices()[:1], "x"), PartitionSpec())

    def compute_views(arrays, scale):
        w = arrays[0]
        views = [
            w.transpose(2, 0, 1),
            jnp.flip(w, (0, 2)),
            w.reshape(2, 2, 1, 5, 3, 2),
            w.reshape(-1, 6) if split == 2 else w.reshape(4, -1),
            w[None, :, None].squeeze(0),
            checkpoint_name(lax.stop_gradient(w.copy()), "w"),
            lax.with_sharding_constraint(w, replicated),
            -(scale * w * 3) / scale**2,
        ]
        return [multiply_rows(view) for view in views]

    assert_matches_dense(compute_views, [sample_members((4, 5, 6), rank, split)], np.float32(1.5))


@pytest.mark.parametrize(("rank", "split"), RANKS_AND_SPLITS)
def test_slices_stay_factored(rank, split):
    def compute_slices(arrays, index):
        w = arrays[0]
        parts = [w[1], w[:, -1], w[index], w[1, 2], lax.slice(w, (1, 0, 1), (4, 5, 6), (2, 1, 3))]
        parts += [lax.dynamic_slice(w, (index, index, index), (2, 4, 3)), w[jnp.stack([index, 0])]]
        parts += [*jnp.split(w, [2], 2), *jnp.split(w, 2), *jnp.unstack(w, axis=1)[:2]]
        return [multiply_rows(part) for part in parts]

    assert_matches_dense(compute_slices, [sample_members((4, 5, 6), rank, split)], np.int32(3))


@pytest.mark.parametrize("rank", [1, 3])
def test_lookups_and_tied_weights(rank):
    def look_up(arrays, tokens):
        table, stack = arrays
        valid = tokens % 6
        return [
            table[tokens],
            table[:, tokens],
            table[valid, valid],
            table[valid, 1:4],
            jnp.take(table, tokens, axis=0),
            jnp.take(table, tokens, axis=1, fill_value=7),
            jnp.take(table, tokens, axis=0, mode="clip"),
            jnp.take(table, tokens, axis=0, mode="wrap"),
            jnp.take_along_axis(table[:2], tokens, axis=1),
            jax.vmap(jax.vmap(lambda token: table[token]))(tokens),
            jax.vmap(lambda table, row: table[row])(stack, valid),
            stack[1][valid],
            (table[valid] + table[None, :3]) @ table.T,
        ]

    arrays = [sample_members((9, 6), rank), sample_members((2, 7, 5), rank)]
    assert_matches_dense(look_up, arrays, np.array([[0, 8, -2], [9, 40, -40]], np.int32))


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    layouts = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("HNCW", "WIHO", "CWNH")]
    layout, group_count = layouts[seed % 3], int(rng.choice([1, 2, 6]))
    sizes = {"N": 2, "C": 6, "I": 6 // group_count, "O": 12, "H": 3, "W": int(rng.integers(1, 3))}
    members = sample_members(tuple(map(sizes.get, layout[1])), 1 + seed % 2 * 2, 1 + seed // 4)
    strides, *dilations = rng.integers(1, 3, (3, 2)).tolist()
    padding = rng.integers(-1, 3, (2, 2)).tolist()

    def convolve(arrays, x):
        settings = strides, padding, *dilations, layout, group_count
        return lax.conv_general_dilated(x, arrays[0], *settings)

    x = sample_normal(*map((sizes | {"H": 8, "W": 7}).get, layout[0]))
    assert_matches_dense(convolve, [members], x)


@pytest.mark.parametrize(
    ("dtype", "rank", "tolerance"),
    [(jnp.bfloat16, 1, 0.02), (jnp.bfloat16, 4, 0.02), (jnp.float16, 4, 0.003)],
)
def test_half_precision_is_kept(dtype, rank, tolerance):
    def apply_layers(arrays, x):
        w, wide, kernel = arrays
        image = lax.conv(x[None], kernel, (1,), "SAME")
        widened = jnp.dot(x, w, preferred_element_type=jnp.float32)
        return x @ (w * 2), x @ wide.astype(dtype), w[jnp.arange(2)], widened, image

    arrays = [sample_members((6, 5), rank, dtype=dtype), sample_members((6, 7), rank)]
    arrays.append(sample_members((8, 3, 2), rank, 1, dtype=dtype))
    assert_matches_dense(apply_layers, arrays, sample_normal(3, 6, dtype=dtype), (), tolerance)


@pytest.mark.usefixtures("float64")
def test_float64_base_with_float32_factors():
    arrays, x = [sample_members((6, 5), 2, dtype=np.float64)], sample_normal(3, 6, dtype=np.float64)
    assert_matches_dense(lambda arrays, x: x @ arrays[0][:, 1:], arrays, x, tolerance=1e-6)


def test_a_scale_that_differs_between_members_leaves_the_base_shared():
    def apply_scaled(arrays, x):
        scale = arrays[0][0, 0]
        w, stack, kernel = (scale * array / 3 for array in arrays[1:])
        products = lax.scan(lambda _, w: (None, x @ w), None, stack)[1], x @ w, w[:, 1:].T @ x[0]
        lookups = w[1], jnp.take(w, jnp.array([2, 9]), axis=0)
        return products, lookups, lax.conv(x[None], kernel, (1,), "SAME")

    arrays = [sample_members(shape) for shape in [(9, 9), (6, 5), (2, 6, 4), (7, 3, 2)]]
    assert_matches_dense(apply_scaled, arrays, sample_normal(3, 6))


def test_other_uses_fall_back_for_that_leaf_alone():
    def apply_others(arrays, x):
        shared, *w = arrays
        return [
            x @ shared,
            w[0].ravel(),
            (w[1] * 4).astype(jnp.int32) // 100,
            x @ (1 / (9 + w[2])),
            x @ (w[3] * x[:1, :5]),
            w[4],
            jnp.broadcast_to(w[5], (2, 6, 5)),
            w[6][:2] @ shared.T,
            w[7].astype(jnp.complex64).real,
            x @ w[8].astype(jnp.float8_e4m3fn).astype(x.dtype),
            jnp.take(w[9] * 2, jnp.array([1, 9]), axis=0, fill_value=7),
        ]

    arrays = [sample_members((6, 5), 2, seed=seed) for seed in range(11)]
    assert_matches_dense(apply_others, arrays, sample_normal(3, 6), range(1, 11))


def test_a_leaf_is_materialized_once_and_its_products_stay_shared():
    def compute_loss(arrays, x):
        w = arrays[0]
        return (x @ w).sum() + jnp.sin(w).sum() + jnp.cos(w.T).sum() + jax.jit(jnp.max)(w)

    jaxpr = assert_matches_dense(compute_loss, [sample_members((6, 5))], sample_normal(3, 6), [0])
    sums = [e.outvars[0].aval.shape for e in walk_equations(jaxpr) if e.primitive.name == "add"]
    assert [shape for shape in sums if 6 in shape] == [(MEMBER_COUNT, 6, 5)]
    assert (3, 5) in get_output_shapes(jaxpr)
