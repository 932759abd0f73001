import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.distributions import cma
from tests import laws


def test_normals_are_standard_and_nearly_orthogonal():
    normals = laws.sample_over_keys(
        lambda key: cma.sample_normals(key, 5, jnp.zeros(12), True), 2000
    )
    np.testing.assert_allclose(np.cov(normals.reshape(-1, 12).T), np.eye(12), atol=0.06)
    unit = normals / np.linalg.norm(normals, axis=2, keepdims=True)
    assert np.abs(np.sum(unit[:, 0] * unit[:, 1], 1)).mean() < 0.05  # 0.24 if independent


def test_update_matches_the_documented_equations():
    rng, size, count, a = np.random.default_rng(0), 3, 8, 2.0
    mean, path, *rows = rng.normal(size=(2 + size + count // 2, size))
    factor, normals, ranks = np.array(rows[:size]), np.array(rows[size:]), rng.permutation(count)
    state = cma.CmaState(*map(np.float32, (mean, factor, path, a)))
    actual = jax.jit(cma.update_distribution)(state, np.float32(normals), ranks, True)

    logs = np.log((count + 1) / 2 / (ranks + 1))
    positive, negative = (x / x.sum() for x in (np.maximum(logs, 0), np.maximum(-logs, 0)))
    mu = a / np.sum((positive - negative / 2) ** 2)
    c, c_1 = (mu + 2) / (size + mu + 5) / a, 1 / ((size + 2) ** 2 + mu) / a
    c_mu = min(c_1 * mu, 0.5 / a)
    u = np.subtract(*np.split(positive - negative / 2, 2))
    v = np.add(*np.split(positive - negative, 2))
    mean = mean + factor @ (u @ normals + 0.25 * path) / a
    path = (1 - c) * path + np.sqrt(c * (2 - c)) * u @ normals / np.linalg.norm(u)
    change = (1 - c_1) * np.eye(size) + c_1 * np.outer(path, path) + c_mu * normals.T * v @ normals
    factor = np.exp(min(1, 0.5 * c / 2 * (np.mean(path**2) - 1.3))) * factor @ change
    for each, expected in zip(actual, (mean, factor, path, a), strict=True):
        np.testing.assert_allclose(each, expected, atol=1e-5)
