"""How far the seeds of evolved networks spread, beside the baselines and on other hypergraphs.

    python -m benchmarks.influence_reach HYPERGRAPH.json...

`adaptive` runs as `jaxevo influence` does, from the shipped config. `published` has the settings
of public code for the method. Each figure is the median over the seeds.
"""

import argparse
from pathlib import Path

import numpy as np

import jaxevo
from benchmarks.timing import describe_machine, print_table
from jaxevo.cli.config import read_config
from jaxevo.cli.optimizers import build_optimizer
from jaxevo.cli.schema import RunConfig
from jaxevo.cli.shipped import CONFIG_DIR
from jaxevo.cli.tasks import build_task

PUBLISHED = [
    "name=published",
    "population_size=100",
    "generations=100",
    "p_crossover=0.8",
    "p_mutation=0.2",
    "scale=",
]


def load_config(path, k, settings=()):
    changes = [f"hypergraph={path}", f"k={k}", *settings]
    return read_config(RunConfig, CONFIG_DIR / "influence.toml", changes)


def search(config, seeds):
    optimizer = build_optimizer(config.optimizer, mesh=None, directions=None)
    limits = config.run.get_values("checkpoints")
    tasks = {seed: build_task(config.problem, seed) for seed in range(seeds)}
    return [
        jaxevo.maximize(task.objective, task.params, optimizer, key=seed, **task.options, **limits)
        for seed, task in tasks.items()
    ]


def compute_median_spread(task, networks):
    return np.median([task.objective(network, *task.options["args"]) for network in networks])


def spreads(files, k, seeds):
    """For each hypergraph, the spread by each method, and that of adaptive's worst seed."""
    found = {path: search(load_config(path, k), seeds) for path in files}
    for path, results in found.items():
        task = build_task(load_config(path, k).problem, seed=0)
        start = task.report(task.params)
        published = search(load_config(path, k, PUBLISHED), seeds)
        others = [each.best for other in found if other != path for each in found[other]]
        methods = {
            "Degree": start["baselines"]["degree"],
            "Greedy": start["baselines"]["greedy"],
            "Start": start["spread"],
            "`published`": np.median([each.fitness for each in published]),
            "`adaptive`": np.median([each.fitness for each in results]),
            "Transferred": compute_median_spread(task, others) if others else np.nan,
        }
        yield path.stem, methods, min(each.fitness for each in results)


def rows(files, counts, seeds):
    ratios = []
    for k in counts:
        for name, methods, worst in spreads(files, k, seeds):
            baseline = max(methods["Degree"], methods["Greedy"])
            ratios.append(np.array(list(methods.values())) / baseline)
            cells = {method: f"{spread:g}" for method, spread in methods.items()}
            yield {"Hypergraph": name, "K": k, **cells, "Worst seed": f"{worst:g}"}
    means = np.exp(np.log(ratios).mean(axis=0))
    cells = {method: f"{mean:.2f}×" for method, mean in zip(methods, means, strict=True)}
    yield {"Hypergraph": "Over the better baseline", "K": "", **cells, "Worst seed": ""}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-k", type=int, nargs="+", default=[10, 20, 30])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    print_table(rows(options.files, options.k, options.seeds))


if __name__ == "__main__":
    main()
