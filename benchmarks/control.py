"""Policies for small control tasks, beside tuned SimpleGA and OpenES, on unseen episodes.

python -m benchmarks.control [--tasks swing-up] [--methods adaptive] [--seeds 21] [--cache FILE]
"""

import argparse
import functools
import types

import jax

import jaxevo
from benchmarks.networks_peers import Cache, Task, describe, run_jaxevo, run_peer, summary, tune
from benchmarks.timing import describe_machine, print_table, replace_operators
from jaxevo import operators, problems

# Each run takes about a second, so a task with costly episodes gets fewer of them.
EVALUATIONS = {
    "swing-up": 25_600,
    "swing-up-48": 12_800,  # with 48 hidden units
    "swing-up-316-316": 6_400,  # with two layers, and 102,385 weights
    "Pendulum-v1": 12_800,
    "MountainCarContinuous-v0": 3_200,
    "Acrobot-v1": 1_600,
}
TEST_KEY, TEST_EPISODES = 2**31 - 1, 256
SIZES_AND_DECAY = [{"end": [0.1, 1.0]}, {"size": [32, 128]}]
GRIDS = {
    "SimpleGA": [{"sigma": [0.03, 0.1, 0.3, 1.0], "crossover": [0.0, 0.5]}, *SIZES_AND_DECAY],
    "OpenES": [{"sigma": [0.1, 0.3, 1.0], "rate": [0.03, 0.1, 0.3]}, *SIZES_AND_DECAY],
}
OPTIMIZERS = {
    "adaptive": jaxevo.adaptive(),
    "genetic": jaxevo.adaptive(crossing_share=0),
    "without-exploration": replace_operators(
        jaxevo.adaptive(), mutation=operators.covariance_mutation()
    ),
}


def create_control_task(name):
    build, hidden = problems.swing_up, [int(x) for x in name.split("-") if x.isdigit()] or [16]
    if not name.startswith("swing-up"):
        build = functools.partial(problems.gymnax_control, name)
    control = build(hidden=hidden)
    sizes = (len(control.params[0]["weight"]), *hidden, len(control.params[-1]["bias"]))

    def start(seed):
        return types.SimpleNamespace(params=problems.init_mlp(jax.random.key(seed), sizes))

    def test(params):
        return float(control.play(params, jax.random.key(TEST_KEY), TEST_EPISODES).total.mean())

    return Task(name, start, control.objective, control.validate, test, EVALUATIONS[name], True)


def measure_peer_returns(peer, task, seeds, cache):
    settings = tune(peer, task, {"size": 32, "end": 1.0}, GRIDS[peer], 2, cache)

    def run_seed(seed):
        name = [task.name, task.evaluations, peer, settings, seed]
        return cache(name, lambda: task.test(run_peer(peer, settings, task, seed)))

    return settings, [run_seed(seed) for seed in range(seeds)]


def measure_task(name, methods, seeds, cache):
    task = create_control_task(name)
    row = {"Task": name, "Evaluations": f"{task.evaluations:,}"}
    for method in methods:
        if method in GRIDS:
            settings, returns = measure_peer_returns(method, task, seeds, cache)
            row[f"{method}'s settings"] = describe(settings)
        else:
            returns = [task.test(run_jaxevo(task, x, OPTIMIZERS[method])) for x in range(seeds)]
        row[method] = summary(returns, ".1f")
    return row


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(EVALUATIONS), choices=EVALUATIONS)
    methods = [*OPTIMIZERS, *GRIDS]
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods)
    parser.add_argument("--seeds", type=int, default=21)
    parser.add_argument("--cache", help="a JSON file that keeps the peers' results")
    options = parser.parse_args(arguments)
    print(describe_machine(), end="\n\n")
    cache = Cache(options.cache)
    rows = (measure_task(x, options.methods, options.seeds, cache) for x in options.tasks)
    return print_table(rows)


if __name__ == "__main__":
    main()
