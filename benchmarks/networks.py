"""An MLP and a CNN on Fashion-MNIST, beside tuned SimpleGA and OpenES, at equal evaluations.

python -m benchmarks.networks [--models mlp cnn] [--seeds 5] [--cache FILE] [--time] [--plot FILE]
"""

import argparse
import functools

import jax
import numpy as np

from benchmarks.networks_peers import Cache, Task, describe, run_jaxevo, run_peer, summary, tune
from benchmarks.timing import describe_machine, measure_median_seconds, print_table
from jaxevo import problems

DATA_DIRECTORY = "/usr/share/datasets/fashion-mnist"
GOAL = 0.77
MODELS = {  # the batch size, the evaluations and the chunk size
    "mlp": (256, 51_200, None),
    "cnn": (64, 12_800, 1),  # on a CPU, convolutions are faster one member at a time
}
SEARCHES = {  # the first settings, and then the grids
    "SimpleGA": (
        {"size": 128, "crossover": 0.5, "end": 1.0},
        [{"sigma": [0.00125, 0.0025, 0.005, 0.01, 0.02]}, {"size": [32, 128]}],
    ),
    "OpenES": (
        {"size": 128, "sigma": 0.01, "end": 1.0},
        [{"rate": [0.0025, 0.005, 0.01, 0.02]}, {"sigma": [0.003, 0.01]}, {"size": [32, 128]}],
    ),
}


def create_classification_task(
    dataset, model, batch_size, evaluations, chunk_size=None, hidden=None
):
    problem = functools.cache(
        lambda seed: problems.classification(
            dataset, model=model, hidden=hidden, batch_size=batch_size, seed=seed
        )
    )
    first = problem(0)
    return Task(
        model,
        problem,
        first.objective,
        lambda params: float(first.accuracy(params, dataset.validation)),
        lambda params: float(first.accuracy(params)),
        evaluations,
        chunk_size=chunk_size,
    )


def curve(run, task, seed):
    """Pairs of evaluations and test accuracy. The last is the run's answer."""
    points = []
    best = run(task, seed, watch=lambda spent, model: points.append((spent, task.test(model))))
    return [*points, (task.evaluations, task.test(best))]


def compare_optimizers(task, seeds, cache):
    """For each optimizer: its settings, the function that runs it, and a curve for each seed."""
    entries = {"adaptive": ({}, run_jaxevo)}
    for peer, (first, stages) in SEARCHES.items():
        settings = tune(peer, task, first, stages, 1, cache)
        entries[peer] = settings, functools.partial(run_peer, peer, settings)
    return {
        name: (
            settings,
            run,
            [
                cache(
                    [task.name, task.evaluations, name, settings, seed],
                    functools.partial(curve, run, task, seed),
                )
                for seed in range(seeds)
            ],
        )
        for name, (settings, run) in entries.items()
    }


def count_evaluations_to_goal(points):
    return next((spent for spent, accuracy in points if accuracy >= GOAL), np.inf)


def time_run(run, task, evaluations):
    short = task._replace(evaluations=int(evaluations))

    def once():
        jax.block_until_ready(run(short, 0))

    once.generations = 1  # so that the whole run is timed
    return once


def rows(task, results, is_timed):
    needed = {
        name: np.median([count_evaluations_to_goal(points) for points in curves])
        for name, (_, _, curves) in results.items()
    }
    reached = {name: count for name, count in needed.items() if is_timed and np.isfinite(count)}
    seconds = measure_median_seconds(
        {name: time_run(results[name][1], task, count) for name, count in reached.items()}
    )
    for name, (settings, _, curves) in results.items():
        yield {
            task.name: name,
            "Test accuracy, %": summary([100 * points[-1][1] for points in curves], ".1f"),
            f"Evaluations to {GOAL:.0%}": f"{needed[name]:,.0f}",
            f"Seconds to {GOAL:.0%}": seconds.get(name, ""),
            "Settings": describe(settings) or "the defaults",
        }


def plot(all_results, path):
    from matplotlib.figure import Figure

    figure = Figure((4.2 * len(all_results), 3), layout="constrained")
    panels = figure.subplots(1, len(all_results), squeeze=False)[0]
    for axes, (model, results) in zip(panels, all_results.items(), strict=True):
        for name, (_, _, curves) in results.items():
            spent, accuracy = np.moveaxis(np.array(curves), 2, 0)
            axes.plot(spent[0], 100 * np.median(accuracy, 0), label=name)
            axes.fill_between(spent[0], 100 * accuracy.min(0), 100 * accuracy.max(0), alpha=0.2)
        axes.set(title=model.upper(), xlabel="evaluations", ylabel="test accuracy, %")
        axes.set_ylim(bottom=50)
        axes.locator_params("x", nbins=5)
    panels[0].legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data", default=DATA_DIRECTORY)
    parser.add_argument("--cache", help="a JSON file that keeps the results of all runs")
    parser.add_argument("--time", action="store_true", help="also time each optimizer")
    parser.add_argument("--plot", help="a PNG file for the learning curves")
    options = parser.parse_args(arguments)
    print(describe_machine(), end="\n\n")
    dataset, cache, results = problems.load_dataset(options.data), Cache(options.cache), {}
    for model in options.models:
        task = create_classification_task(dataset, model, *MODELS[model])
        results[model] = compare_optimizers(task, options.seeds, cache)
        print_table(rows(task, results[model], options.time))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
