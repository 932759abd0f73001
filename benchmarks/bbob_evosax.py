"""evosax's optimizers on COCO's BBOB instances, as peers for benchmarks.bbob."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from evosax import algorithms

from jaxevo.problems import bbob_gap


def grid(**choices):
    return [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]


# `size` and `elite` shape the program. `last_std` ends SimpleGA's exponential decay from 1, and
# every other setting is a field of the algorithm's own Params.
GRIDS = {
    "SimpleGA": grid(
        size=[32, 128], elite=[0.25], crossover_rate=[0.0, 0.5], last_std=[1e-2, 1e-4, 1e-7]
    ),
    "GESMR_GA": grid(size=[33, 129], elite=[0.25], std_meta=[1.5, 2.0]),
    "SAMR_GA": grid(size=[32], elite=[0.25], std_meta=[1.1, 1.3, 2.0]),
    "MR15_GA": grid(size=[32], elite=[0.25], std_ratio=[0.05, 0.1, 0.2]),
    "LearnedGA": grid(size=[32], std_init=[0.3, 1.0]),
    "DifferentialEvolution": grid(
        size=[32], elitism=[True, False], crossover_rate=[0.2, 0.9], differential_weight=[0.5, 0.8]
    ),
    "CMA_ES": grid(size=[16, 32, 64], std_init=[1.0, 2.0]),
}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _run(name, size, elite, budget, settings, function, instances, keys):
    settings, generations = dict(settings), budget // size
    dimension, options = instances.solution.shape[-1], {}
    if name == "SimpleGA":
        last = settings.pop("last_std")
        options["std_schedule"] = lambda generation: last ** (generation / generations)
    if name == "GESMR_GA":
        options["num_groups"] = 8
    algorithm = getattr(algorithms, name)(size, jnp.zeros(dimension), **options)
    algorithm.elite_ratio = elite or algorithm.elite_ratio
    params = algorithm.default_params.replace(**settings)

    def run(instance, key):
        gaps_of = jax.vmap(lambda x: bbob_gap(x, function, instance))
        key_start, key_init, key = jax.random.split(key, 3)
        points = jax.random.uniform(key_start, (size, dimension), minval=-4, maxval=4)
        if name == "CMA_ES":
            state, first = algorithm.init(key_init, points[0], params), jnp.zeros(0)
        else:
            gaps = gaps_of(points)
            state = algorithm.init(key_init, points, gaps + instance.optimum, params)
            first = gaps.min(keepdims=True)

        def generation(state, key):
            key_ask, key_tell = jax.random.split(key)
            points, state = algorithm.ask(key_ask, state, params)
            gaps = gaps_of(points)
            state, _ = algorithm.tell(key_tell, points, gaps + instance.optimum, state, params)
            return state, jnp.nanmin(gaps)

        keys = jax.random.split(key, generations - first.size)
        return jnp.concatenate([first, jax.lax.scan(generation, state, keys)[1]])

    return jax.vmap(jax.vmap(run, (None, 0)))(instances, keys)


def run_evosax(name, function, instances, seeds, budget, marks, size, elite=None, **settings):
    """The least gap of each instance and seed within each number of evaluations in `marks`.

    There are no bounds, and starts are uniform in [-4, 4], which holds every optimum but f5's.
    """
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(each.arrays for each in instances))
    keys = jax.random.split(jax.random.key(function), (len(instances), seeds))
    gaps = _run(name, size, elite, budget, settings, np.int32(function), stacked, keys)
    gaps = np.pad(gaps, ((0, 0), (0, 0), (1, 0)), constant_values=np.inf)
    return np.fmin.accumulate(gaps, -1)[..., marks // size]
