"""Large searches through `minimize`, with `rescore=False`: time, and the whole process's memory.

    python -m benchmarks.scale [wide tall nearest devices indices network quality]

Each search runs in a process of its own. `network` and `quality` need Fashion-MNIST.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from benchmarks.timing import print_chosen_tables, sphere
from jaxevo import problems

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def apart(function, *args, **settings):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args, **settings).result()


def read_peak_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def search(size, genes, generations, **settings):
    optimizer = jaxevo.published(size, rescore=False, **settings)
    jaxevo.minimize(sphere, jnp.ones(genes), optimizer, key=0, generations=1)  # compiles
    seconds = []
    for count in (1, 1 + generations):
        start = time.perf_counter()
        jaxevo.minimize(sphere, jnp.ones(genes), optimizer, key=0, generations=count)
        seconds.append(time.perf_counter() - start)
    each = (seconds[1] - seconds[0]) / generations
    return {
        "N × D": " ".join([f"{size:,} × {genes:,}", *settings.values()]),
        "peak GB": read_peak_gigabytes(),
        "in float32 populations": read_peak_gigabytes() * 1e9 / (4 * size * genes),
        "ns a gene": 1e9 * each / (size * genes),
        "ns a member": 1e9 * each / size,
    }


def wide():
    yield apart(search, 256, 65_536, 200)
    yield apart(search, 128, 10**7, 8)
    yield apart(search, 128, 10**7, 8, dtype="bfloat16")


def tall():
    yield apart(search, 16_384, 64, 600)
    yield apart(search, 131_072, 64, 80)


def nearest():
    yield apart(search, 16_384, 64, 2, distance="nearest")


def on_eight_devices(size, genes):
    jax.config.update("jax_num_cpu_devices", 8)
    params = jax.ShapeDtypeStruct((genes,), jnp.float32)
    alone = jaxevo.published(size, rescore=False)
    eighth = jaxevo.estimate_memory(alone, params, sphere).total / 8
    rows = []
    for axes in ({"members": 8}, {"genes": 8}, {"members": 2, "genes": 4}):
        optimizer = alone.replace(mesh=jax.make_mesh(tuple(axes.values()), tuple(axes)))
        each = jaxevo.estimate_memory(optimizer, params, sphere).total
        rows.append(
            {f"{size} × {genes:,}": axes, "MB on each": each / 1e6, "eighths": each / eighth}
        )
    return rows


def devices():
    return apart(on_eight_devices, 256, 1_000_003)


def past_two_billion(size, genes):
    optimizer = jaxevo.published(size, rescore=False, dtype=jnp.bfloat16)
    state = optimizer.init(0, jnp.ones(genes))
    row = jax.jit(lambda rows, index: rows[index].astype(jnp.float32))
    flat_start = (size - 1) * genes - 2**31  # where the last row would be if an index wrapped
    echo = np.roll(row(state.population.rows, flat_start // genes), -(flat_start % genes))
    correlation = np.corrcoef(row(state.population.rows, size - 1)[: 10**6], echo[: 10**6])[0, 1]
    step = jax.jit(lambda state: optimizer.step(state, sphere)[0], donate_argnums=0)
    for _ in range(3):
        state = step(state)
    scores = [
        np.sum(np.square(row(state.population.rows, index), dtype=float)) for index in range(size)
    ]
    return {
        "genes in the population": f"{size * genes:,}",
        "largest relative error of a stored score": float(
            np.max(abs(state.fitness / np.array(scores) - 1))
        ),
        "correlation of draws 2³¹ apart": float(correlation),
    }


def indices():
    yield apart(past_two_billion, 64, 36_000_001)


def large_network(generations):
    task = problems.classification(
        problems.load_dataset(FASHION_MNIST), hidden=(16,), batch_size=128
    )
    params = problems.init_mlp(jax.random.key(0), (784, 6700, 6700, 10))
    batch, unseen = task.batches[0], task.batches[1]
    optimizer = jaxevo.adaptive(256, rescore=False, encoding=jaxevo.low_rank(4))
    result = jaxevo.minimize(
        task.objective, params, optimizer, key=0, args=(batch,), generations=generations
    )
    losses = [
        [float(task.objective(x, data)) for x in (params, result.best)] for data in (batch, unseen)
    ]
    return {
        "weights": f"{sum(leaf.size for leaf in jax.tree.leaves(params)):,}",
        "generations": result.generations,
        "peak GB": read_peak_gigabytes(),
        "loss on its batch": "{:.3f} → {:.3f}".format(*losses[0]),
        "on another": "{:.3f} → {:.3f}".format(*losses[1]),
    }


def network():
    yield apart(large_network, 4)


def quality(evaluations=25_600):
    """The usual minibatch search, with rescoring, on the 784-32-10 network."""
    task = problems.classification(problems.load_dataset(FASHION_MNIST), hidden=(32,))
    for name, size, settings in (
        ("float32", 32, {}),
        ("bfloat16", 32, {"dtype": jnp.bfloat16}),
        ("low_rank(4)", 32, {"encoding": jaxevo.low_rank(4)}),
        ("float32", 4, {}),
    ):
        optimizer = jaxevo.adaptive(size, **settings)
        options = {"batches": task.batches, "evaluations": evaluations}
        results = [
            jaxevo.minimize(task.objective, task.params, optimizer, key=seed, **options)
            for seed in range(3)
        ]
        yield {
            "genes": name,
            "members": size,
            "MB of population": results[0].state.population.rows.nbytes / 1e6,
            "test accuracy, %": 100 * median(float(task.accuracy(each.best)) for each in results),
        }


if __name__ == "__main__":
    print_chosen_tables(__doc__, wide, tall, nearest, devices, indices, network, quality)
