"""Runs on a mesh, and with an encoding."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxevo
from tests.loop.common import OPTIMIZER, get_snapshot, record_compilations

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def sphere(x):
    return (x**2).sum()


def on_host(x):
    return sphere(np.asarray(x))


@pytest.mark.parametrize(("map", "rescore"), [(None, False), (map, True)])
def test_the_validated_member_survives_the_folds_of_an_encoding(map, rescore, tmp_path):
    seen = []

    def validate(x):
        seen.append(np.asarray(x))
        return float(not np.array_equal(x, seen[0]))

    def run(generations, rank=2, **options):
        encoding = jaxevo.low_rank(rank, fold_every=3)
        optimizer = OPTIMIZER.replace(encoding=encoding, rescore=rescore, budget=1000)
        options |= {"generations": generations, "validate": validate, "every": 2, "map": map}
        return jaxevo.minimize(sphere, jnp.ones((5, 4)), optimizer, key=0, **options)

    run(7, checkpoint_dir=tmp_path)
    result = run(14, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(result.best, seen[0])
    assert result.fitness == pytest.approx(on_host(result.best), rel=1e-5)
    assert result.history["best_fitness"][-1] < result.fitness
    assert get_snapshot(result) == get_snapshot(run(14))
    if map:
        with pytest.raises(ValueError, match=r"encoding was .*'rank': 2.*'rank': 3"):
            run(20, rank=3, checkpoint_dir=tmp_path)


@pytest.mark.parametrize("is_set", [False, True])
def test_a_run_on_a_mesh_resumes_on_other_devices(is_set, tmp_path):
    def objective(x, batch):
        return sphere(x - batch + 2 * jnp.asarray(np.zeros(1001, np.float32)))  # closed-over data

    def run(generations, devices, kind=AxisType.Explicit, shift=0.0):
        cpus = jax.devices("cpu")[:devices]
        if len(cpus) < devices:
            pytest.skip(f"It needs {devices} CPU devices.")
        mesh = jax.make_mesh((devices,), ("genes",), (kind,), devices=cpus) if devices else None
        options = {"generations": generations, "validate": on_host, "every": 2}
        options |= {"batches": [shift], "checkpoint_dir": tmp_path, "callback": lambda _: None}
        optimizer = OPTIMIZER.replace(mesh=mesh)
        with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
            result = jaxevo.minimize(objective, np.ones(1001), optimizer, key=0, **options)
        assert result.fitness == pytest.approx(on_host(np.asarray(result.best) - shift), rel=1e-4)
        assert len(result.state.population.rows.devices()) == (devices or 1)
        assert len(result.history["generation"]) == generations
        return result

    run(1, 4)
    run(2, 4)
    with record_compilations() as compiled:
        first = run(7, 4)
    assert not compiled
    if is_set:
        with pytest.warns(RuntimeWarning, match="objective has changed"):
            run(9, 4, shift=0.5)
    else:
        second, third = run(12, 2, AxisType.Auto), run(17, 0)
        assert third.fitness < second.fitness < first.fitness
