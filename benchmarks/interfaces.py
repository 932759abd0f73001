"""Each feature through each interface, on a small and a large input of awkward sizes.

    python -m benchmarks.interfaces [features interfaces commands]

A run's first call is timed too, so that compiling and start-up count.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxevo
from benchmarks.timing import (
    compile_optimizer_scan,
    compile_simple_ga_scan,
    measure_median_seconds,
    print_chosen_tables,
    sphere,
)

SIZES = {"small": (37, 1009, 600), "large": (201, 50_021, 8)}  # members, genes, generations


def leaves(genes, count=300):
    """A model of vectors whose sizes span two orders of magnitude."""
    shares = np.random.default_rng(0).lognormal(0, 1.2, count)
    sizes = 1 + (shares / shares.sum() * (genes - count)).astype(int)
    sizes[0] += genes - sizes.sum()
    return [np.ones(size, np.float32) for size in sizes]


def create_feature_runs(size, genes, generations):
    flat = np.ones(genes, np.float32)
    widths = np.linspace(1, 2, genes, dtype=np.float32)

    def run(params=flat, preset=jaxevo.published, **settings):
        return compile_optimizer_scan(
            preset(size, **{"rescore": False} | settings), params, generations
        )

    with jax.enable_x64(True):
        double = run(flat.astype(np.float64))

    def in_float64():
        with jax.enable_x64(True):
            double()

    vars(in_float64).update(generations=generations, compile_seconds=double.compile_seconds)
    return {
        "flat": run(),
        "300 leaves": run(leaves(genes)),
        "array bounds": run(lower=-widths, upper=widths),
        "p_mutation=0.01": run(p_mutation=0.01),
        "distance best": run(distance="best"),
        "distance nearest": run(distance="nearest"),
        "float64": in_float64,
        "bfloat16": run(dtype=jnp.bfloat16),
        "rescoring": run(rescore=True),
        "chunk_size=16": run(chunk_size=16),
        "adaptive": run(preset=jaxevo.adaptive),
        "adaptive, rescoring": run(preset=jaxevo.adaptive, rescore=True),
        "evosax SimpleGA": compile_simple_ga_scan(size, genes, generations),
    }


class Calls:
    """A function that runs some generations, whose first call is timed as its compile time."""

    def __init__(self, function, generations):
        self.function, self.generations = function, generations
        start = time.perf_counter()
        self()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self):
        jax.block_until_ready(self.function())


def repeat_step(step, carry, generations):
    """`carry = step(carry)`, called from Python for each generation."""

    def run():
        nonlocal carry
        for _ in range(generations):
            carry = step(carry)
        return carry

    return Calls(run, generations)


def create_interface_runs(size, genes, generations):
    optimizer, start = jaxevo.published(size, rescore=False), jnp.ones(genes)
    transformation, score = jaxevo.as_optax(optimizer, 0), jax.jit(jax.vmap(sphere))

    repeat = functools.partial(repeat_step, generations=generations)

    def ask_and_tell(state):
        candidates, state = optimizer.ask(state)
        return optimizer.tell(state, candidates, score(candidates))[0]

    def update(carry):
        updates, state = transformation.update(None, carry[1], carry[0], value_fn=sphere)
        return optax.apply_updates(carry[0], updates), state

    def step(state):
        return optimizer.step(state, sphere)[0]

    def minimize():
        return jaxevo.minimize(sphere, start, optimizer, key=0, generations=10 * generations).state

    return {
        "flat": compile_optimizer_scan(optimizer, start, generations),
        "minimize": Calls(minimize, 10 * generations),
        "step, jitted and donated": repeat(
            jax.jit(step, donate_argnums=0), optimizer.init(0, start)
        ),
        "step, without jit": repeat(step, optimizer.init(0, start)),
        "ask and tell, without jit": repeat(ask_and_tell, optimizer.init(0, start)),
        "as_optax, jitted and donated": repeat(
            jax.jit(update, donate_argnums=0), (start + 0, transformation.init(start))
        ),
    }


def compare(runs_at):
    rows = {}
    for label, shape in SIZES.items():
        runs = runs_at(*shape)
        seconds = measure_median_seconds(runs, 3)
        for name, run in runs.items():
            rows.setdefault(name, {"": name}).update(
                {
                    f"{label}: ms": 1e3 * seconds[name],
                    f"{label}: × flat": seconds[name] / seconds["flat"],
                    f"{label}: start, s": run.compile_seconds,
                }
            )
    return rows.values()


def features():
    return compare(create_feature_runs)


def interfaces():
    return compare(create_interface_runs)


def commands():
    """Each command twice in one empty directory, which also holds the compilation cache."""
    with tempfile.TemporaryDirectory() as directory:
        generator = np.random.default_rng(0)
        edges = [generator.choice(499, 4, replace=False) for _ in range(701)]
        np.savetxt(Path(directory, "edges.txt"), edges, "%d")
        environment = os.environ | {"XDG_CACHE_HOME": directory}
        for command in (
            "--help",
            "configs",
            "run",
            "influence edges.txt -k 11",
            "bench",
        ):
            row = {"jaxevo": f"`{command}`"}
            for turn in ("first, s", "again, s"):
                start = time.perf_counter()
                line = [sys.executable, "-m", "jaxevo", *command.split()]
                subprocess.run(
                    line, cwd=directory, env=environment, check=True, capture_output=True
                )
                row[turn] = time.perf_counter() - start
            yield row


if __name__ == "__main__":
    print_chosen_tables(__doc__, features, interfaces, commands)
