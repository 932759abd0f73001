"""How busy `Workers` keeps its processes, when the durations of evaluations vary tenfold.

    python -m benchmarks.workers [utilization overhead]

An evaluation sleeps for 0.1 to 1 second, log-uniformly, so the figure needs no free cores.
"""

import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

import jaxevo
from benchmarks.timing import print_chosen_tables
from jaxevo.storage.evaluation_log import FILE_NAME

WORKER_COUNT, START = 8, np.zeros(10)


def rosenbrock(x):
    return float(np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2))


def sleep_and_score(x):
    start = time.time()
    time.sleep(10 ** -np.random.default_rng(zlib.crc32(x.tobytes())).random())
    return rosenbrock(x), {"start": start, "end": time.time()}


def compute_busy_share(log, start_time):
    """From `start_time` to the end of the last call."""
    starts, ends = (log[name].clip(lower=start_time) for name in ("aux/start", "aux/end"))
    return f"{(ends - starts).sum() / WORKER_COUNT / (ends.max() - start_time):.0%}"


def utilization(evaluations=1000):
    """The first calls overlap with the start of the processes, and with compiling."""
    searches = {
        "default": jaxevo.adaptive(),
        "without a surrogate": jaxevo.adaptive(surrogate=False),
    }
    for name, optimizer in searches.items():
        with tempfile.TemporaryDirectory() as directory:
            result = jaxevo.minimize(
                sleep_and_score,
                START,
                optimizer,
                key=0,
                evaluations=evaluations,
                has_aux=True,
                map=jaxevo.Workers(WORKER_COUNT),
                checkpoint_dir=directory,
            )
            log = pd.read_json(Path(directory, FILE_NAME), lines=True)
        yield {
            "Search": name,
            "Calls": len(log),
            "Busy": compute_busy_share(log, log["aux/start"].min()),
            "After 100 calls": compute_busy_share(log, log["aux/end"].nsmallest(100).max()),
            "Seconds": result.seconds,
            "Fitness": result.fitness,
        }


def overhead(evaluations=1000):
    """Milliseconds for each evaluation of a free objective, after the first tenth of the run."""
    for name, map_function in {"map": map, "Workers(2)": jaxevo.Workers(2)}.items():
        for surrogate in (True, False):
            with tempfile.TemporaryDirectory() as directory:
                jaxevo.minimize(
                    lambda x: (rosenbrock(x), {"end": time.time()}),
                    START,
                    jaxevo.adaptive(surrogate=surrogate),
                    key=0,
                    evaluations=evaluations,
                    has_aux=True,
                    map=map_function,
                    checkpoint_dir=directory,
                )
                times = pd.read_json(Path(directory, FILE_NAME), lines=True)["aux/end"]
            milliseconds = 1e3 * np.diff(np.sort(times)[evaluations // 10 :]).mean()
            yield {"map": name, "Surrogate": surrogate, "ms": milliseconds}


if __name__ == "__main__":
    print_chosen_tables(__doc__, utilization, overhead)
