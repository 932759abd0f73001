"""What the run loop costs: against a bare scan, with checkpoints, and over a million generations.

python -m benchmarks.long_runs [overhead] [checkpoints] [million] [memory]
"""

import importlib
import itertools
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import psutil

import jaxevo
from benchmarks.timing import print_chosen_tables

SHAPES = [(64, 32), (1024, 1000), (256, 65536)]


def sphere(x):
    return x @ x


def measure_seconds(function):
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def runner(size, genes):
    """A warm `run(generations, **options)`, and the generations that it does in a second."""
    optimizer = jaxevo.published(size, rescore=False)

    def run(generations, **options):
        params = jnp.ones(genes)
        return jaxevo.minimize(
            sphere, params, optimizer, key=0, generations=generations, progress=False, **options
        )

    run(2)
    return run, optimizer, round(run(10**9, seconds=0.7).generations / 0.7)


def overhead(seconds=2, repeats=5):
    """Both start from the model and keep the whole history. Neither time includes compiling."""
    for size, genes in SHAPES:
        run, optimizer, rate = runner(size, genes)
        count = rate * seconds

        def scan(state, optimizer=optimizer, count=count):
            return jax.lax.scan(lambda s, _: optimizer.step(s, sphere), state, length=count)

        def start(optimizer=optimizer, genes=genes):
            return optimizer.init(0, jnp.ones(genes))

        compiled = jax.jit(scan, donate_argnums=0).lower(start()).compile()
        pairs = [
            (measure_seconds(lambda: compiled(start())), measure_seconds(lambda: run(count)))  # noqa: B023
            for _ in range(repeats)
        ]
        bare, ours = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(second / first for first, second in pairs)  # cancels drift
        yield {
            "N × D": f"{size:,} × {genes:,}",
            "Generations": f"{count:,}",
            "Bare `scan`, s": bare,
            "`minimize`, s": ours,
            "Ratio": ratio,
        }


def checkpoints(seconds=35):
    """Saves hold the search up, so their time is the cost. Two whole runs differ by more."""
    size, genes = SHAPES[-1]
    run, _, _ = runner(size, genes)
    importing = measure_seconds(lambda: importlib.import_module("jaxevo.loop.checkpointing"))
    checkpointer, saves = sys.modules["jaxevo.loop.checkpointing"].Checkpointer, []

    def timed(self, save=checkpointer.save):
        saves.append(measure_seconds(lambda: save(self)))

    with tempfile.TemporaryDirectory() as directory, mock.patch.object(checkpointer, "save", timed):
        whole = measure_seconds(lambda: run(None, seconds=seconds, checkpoint_dir=directory))
    cost = (importing + sum(saves)) / (whole - sum(saves))
    yield {
        "N × D": f"{size:,} × {genes:,}",
        "Run, s": whole,
        "Importing orbax, s": importing,
        "Each save, s": ", ".join(f"{save:.2f}" for save in saves),
        "Cost": f"{cost:.1%}",
    }


def million(parts=5):
    run, _, _ = runner(16, 8)
    every, process = 10**6 // parts, psutil.Process()
    marks = [(0, time.perf_counter(), process.memory_info().rss, 0)]

    def mark(result):
        history = sum(column.nbytes for column in result.history.values())
        marks.append((result.generations, time.perf_counter(), process.memory_info().rss, history))

    run(1, callback=lambda _: None, every=1)
    run(10**6, callback=mark, every=every)
    for before, (generations, clock, memory, history) in itertools.pairwise(marks):
        yield {
            "Generations": f"{generations:,}",
            "µs each": (clock - before[1]) / every * 1e6,
            "Memory gained, MB": round((memory - marks[0][2]) / 1e6),
            "History, MB": round(history / 1e6),
        }


def measure_peak_populations(size, genes):
    runner(8, 64)
    before = psutil.Process().memory_info().rss
    optimizer = jaxevo.published(size, rescore=False)
    jaxevo.minimize(sphere, jnp.ones(genes), optimizer, key=0, generations=4, progress=False)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / (size * genes * 4)


def memory(size=256, genes=1_000_003):
    """The host's peak, so it means something only on a CPU, under Linux."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        peak = fresh.submit(measure_peak_populations, size, genes).result()
    yield {"N × D": f"{size:,} × {genes:,}", "Peak memory, populations": peak}


if __name__ == "__main__":
    print_chosen_tables(__doc__, overhead, checkpoints, million, memory)
