"""Speed on a GPU beside evosax: generations under `scan`, and through each interface.

    python -m benchmarks.gpu [generations interfaces leaves]

A ratio is the peer's time over ours. The peer runs on each of JAX's key implementations, and the
fastest counts.
"""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

import jaxevo
from benchmarks.interfaces import create_interface_runs, repeat_step
from benchmarks.kernel_profile import profile_kernels
from benchmarks.throughput import choose_generation_count
from benchmarks.timing import (
    compile_optimizer_scan,
    compile_peer_scan,
    create_open_es,
    create_simple_ga,
    measure_median_seconds,
    print_chosen_tables,
    sphere,
)

KEY_IMPLEMENTATIONS = ["threefry2x32", "threefry4x32", "philox4x32", "rbg"]
PEERS = {"published": create_simple_ga, "adaptive": create_open_es}
SHAPES = [
    ("published", 64, 32),
    ("published", 1024, 1000),
    ("published", 256, 65_536),
    ("published", 1024, 131_072),
    ("published", 1024, 1_048_576),
    ("published", 16_384, 64),
    ("published", 131_072, 64),
    ("adaptive", 32, 25_450),
    ("adaptive", 4096, 2000),
    ("adaptive", 1024, 131_072),
]
MAX_GENERATIONS = 400  # in one timed call


def measure_generation(preset, size, gene_count):
    generation_count = min(MAX_GENERATIONS, choose_generation_count(size, gene_count))
    optimizer = getattr(jaxevo, preset)(size, rescore=False)
    own = compile_optimizer_scan(optimizer, jnp.ones(gene_count), generation_count)
    compile_peer = functools.partial(
        compile_peer_scan, PEERS[preset], size, gene_count, generation_count
    )
    with ThreadPoolExecutor(1 if size * gene_count > 2**29 else None) as executor:
        peers = dict(
            zip(KEY_IMPLEMENTATIONS, executor.map(compile_peer, KEY_IMPLEMENTATIONS), strict=True)
        )
    seconds = measure_median_seconds({"own": own, **peers})
    fastest = min(peers, key=seconds.get)
    return {
        "Optimizer": f"`{preset}`",
        "N × D": f"{size:,} × {gene_count:,}",
        "µs": f"{1e6 * seconds['own']:,.0f}",
        "Peer, µs": f"{1e6 * seconds[fastest]:,.0f}",
        "Its key": fastest,
        "Ratio": seconds[fastest] / seconds["own"],
        "Ratio on threefry": min(seconds["threefry2x32"], seconds["threefry4x32"]) / seconds["own"],
        "Kernels": round(profile_kernels(own)[0].total() / generation_count),
        "Compile, s": own.compile_seconds,
        "Peak, MB": f"{own.peak_bytes / 1e6:,.1f}",
        "Peer's, MB": f"{peers[fastest].peak_bytes / 1e6:,.1f}",
    }


def generations():
    return (measure_generation(*shape) for shape in SHAPES)


def interfaces():
    """Microseconds for a generation of `published`."""
    for size, gene_count in ((64, 32), (256, 65_536)):
        runs = create_interface_runs(size, gene_count, 200)
        start, step = create_simple_ga(size, gene_count)
        runs["evosax ask and tell"] = repeat_step(step, start(jax.random.key(0)), 200)
        times = {name: 1e6 * seconds for name, seconds in measure_median_seconds(runs, 3).items()}
        yield {"N × D": f"{size:,} × {gene_count:,}"} | {k: f"{v:,.0f}" for k, v in times.items()}


def leaves():
    """The first call of `minimize`, which traces and compiles, on 100,000 genes."""
    for leaf_count in (2, 1000):
        model = jnp.split(jnp.ones(100_000), leaf_count)
        start = time.perf_counter()
        jaxevo.minimize(sphere, model, key=0, generations=2)
        yield {"Leaves": leaf_count, "First call, s": time.perf_counter() - start}


if __name__ == "__main__":
    print_chosen_tables(__doc__, generations, interfaces, leaves)
