"""Brax locomotion: the default search beside evosax's OpenES and ARS, at equal environment steps.

    python -m benchmarks.locomotion [--tasks ant ...] [--methods ARS ...] [--tune] [--cache FILE]
    python -m benchmarks.locomotion --overhead

All methods get the same policy, rollout and observation statistics, and their schedules follow the
fraction of the steps that is spent. `--tune` repeats the grid search that chose PEER_SETTINGS.
"""

import argparse
import functools
import itertools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms import ARS, Open_ES

import jaxevo
from benchmarks.networks_peers import TUNING_SEED, Cache, describe, summary
from benchmarks.timing import Scanned, describe_machine, measure_median_seconds, print_table
from jaxevo import problems


class Task(NamedTuple):
    environment: str
    backend: str
    episode_length: int
    step_budget: int

    def get_progress(self, step_count):
        return step_count / self.step_budget


TASKS = {
    "ant": Task("ant", "spring", 200, 1_200_000),
    "halfcheetah": Task("halfcheetah", "spring", 200, 800_000),
    "hopper": Task("hopper", "spring", 500, 1_500_000),
    "swimmer": Task("swimmer", "generalized", 250, 750_000),
}
SIGMAS, SIZES = [0.02, 0.04, 0.08, 0.16], {"size": [16, 32, 128]}
GRIDS = {
    "OpenES": [{"sigma": SIGMAS, "rate": [0.005, 0.01, 0.03, 0.1]}, SIZES],
    "ARS": [
        {"sigma": SIGMAS, "rate": [0.01, 0.02, 0.06, 0.15]},
        SIZES,
        {"elite_ratio": [0.25, 0.5]},
    ],
}
FIRST_SETTINGS = {"OpenES": {"size": 32}, "ARS": {"size": 32, "elite_ratio": 0.25}}
PEER_SETTINGS = {
    "ant": {
        "OpenES": {"size": 16, "sigma": 0.02, "rate": 0.005},
        "ARS": {"size": 32, "elite_ratio": 0.25, "sigma": 0.02, "rate": 0.01},
    },
    "halfcheetah": {
        "OpenES": {"size": 32, "sigma": 0.08, "rate": 0.03},
        "ARS": {"size": 32, "elite_ratio": 0.25, "sigma": 0.08, "rate": 0.02},
    },
    "hopper": {
        "OpenES": {"size": 32, "sigma": 0.02, "rate": 0.03},
        "ARS": {"size": 32, "elite_ratio": 0.25, "sigma": 0.04, "rate": 0.06},
    },
    "swimmer": {
        "OpenES": {"size": 32, "sigma": 0.04, "rate": 0.03},
        "ARS": {"size": 16, "elite_ratio": 0.25, "sigma": 0.04, "rate": 0.06},
    },
}
TEST_EPISODES = 32


@functools.cache
def create_control(task):
    return problems.brax_control(
        task.environment, backend=task.backend, episode_length=task.episode_length
    )


def create_start(task, seed):
    settings = {"backend": task.backend, "episode_length": task.episode_length, "seed": seed}
    return problems.brax_control(task.environment, **settings).params


@functools.cache
def compile_generation(task, size):
    control, optimizer = create_control(task), jaxevo.adaptive(size, maximize=True)

    @jax.jit
    def run_generation(state, progress):
        # The budget is in evaluations, and episodes differ in length.
        budget = jnp.where(progress > 0, state.evaluation_count.low / progress, jnp.inf)
        state = state.replace_constants(budget=budget)
        state = optimizer.step(state, control.objective)[0]
        observations = state.observations
        return state, observations.current[0].count + observations.pending[0].count

    return optimizer, run_generation


def search_with_default(task, seed, get_progress, size=None):
    """Yield the steps so far and a function that gives the model, after each generation."""
    optimizer, run_generation = compile_generation(task, size)
    state, step_count = optimizer.init(seed, create_start(task, seed)), 0.0
    while True:
        state, step_count = run_generation(state, np.float32(get_progress(step_count)))
        yield (step_count := float(step_count)), lambda state=state: optimizer.best(state)[0]


@functools.cache
def compile_evaluation(task):
    control = create_control(task)

    @jax.jit
    def evaluate_members(members, statistics, key):
        def evaluate_member(weights):
            params = {"policy": weights, "statistics": statistics}
            return control.objective(params, key)

        returns, observed = jax.vmap(evaluate_member)(members)
        return returns, statistics.merge(observed.reduce())

    return evaluate_members


def search_with_peer(task, seed, get_progress, peer, size, sigma, rate, elite_ratio=None):
    """Like `search_with_default`. The learning rate decays to 0 along a cosine."""
    start, evaluate_members = create_start(task, seed), compile_evaluation(task)
    create_optimizer = optax.adam if peer == "OpenES" else optax.sgd
    algorithm = (Open_ES if peer == "OpenES" else ARS)(
        size,
        start["policy"],
        optimizer=optax.inject_hyperparams(create_optimizer)(rate),
        std_schedule=optax.constant_schedule(np.float32(sigma)),
    )
    algorithm.elite_ratio = elite_ratio
    key, statistics, defaults = jax.random.key(seed), start["statistics"], algorithm.default_params
    state = algorithm.init(key, start["policy"], defaults)
    while True:
        key, ask_key, episode_key = jax.random.split(key, 3)
        decay = (1 + np.cos(np.pi * get_progress(float(statistics.count)))) / 2
        state.opt_state.hyperparams["learning_rate"] = jnp.float32(rate * decay)
        members, state = algorithm.ask(ask_key, state, defaults)
        returns, statistics = evaluate_members(members, statistics, episode_key)
        state = algorithm.tell(key, members, -returns, state, defaults)[0]

        def get_model(state=state, statistics=statistics):
            return {"policy": algorithm.get_mean(state), "statistics": statistics}

        yield float(statistics.count), get_model


def measure_run(task, search):
    """The test returns after half and all of the steps, and the seconds after compiling."""
    returns, seconds = [], 0.0
    step_count, get_model = next(search)
    for limit in (task.step_budget / 2, task.step_budget):
        start = time.perf_counter()
        while step_count < limit:
            step_count, get_model = next(search)
        seconds += time.perf_counter() - start
        returns.append(float(create_control(task).test(get_model(), TEST_EPISODES)))
    return [*returns, seconds]


def measure_peer(task, seed, peer, settings, cache):
    search = search_with_peer(task, seed, task.get_progress, peer, **settings)
    return cache([task, peer, settings, seed], lambda: measure_run(task, search))


def tune_peer(task, peer, seed_count, cache):
    """Search each stage's grid in turn, with the other settings at their best so far."""

    def compute_return(settings):
        seeds = range(TUNING_SEED, TUNING_SEED + seed_count)
        return np.mean([measure_peer(task, seed, peer, settings, cache)[1] for seed in seeds])

    best = FIRST_SETTINGS[peer]
    for grid in GRIDS[peer]:
        points = (dict(zip(grid, x, strict=True)) for x in itertools.product(*grid.values()))
        best = max((best | point for point in points), key=compute_return)
    return best


def compare_methods(name, options, cache):
    task, seeds = TASKS[name], range(options.seeds)
    task = task._replace(step_budget=round(options.step_fraction * task.step_budget))
    for method in options.methods:
        if method == "adaptive":
            searches = (search_with_default(task, seed, task.get_progress) for seed in seeds)
            settings, runs = {}, [measure_run(task, search) for search in searches]
        else:
            is_tuned = options.tune and tune_peer(task, method, options.tune, cache)
            settings = is_tuned or PEER_SETTINGS[name][method]
            runs = [measure_peer(task, seed, method, settings, cache) for seed in seeds]
        half, final, seconds = zip(*runs, strict=True)
        yield {
            "Task": name,
            "Method": method,
            "After half the steps": summary(half, ".0f"),
            "Final": summary(final, ".0f"),
            "Seconds": f"{np.median(seconds):.0f}",
            "Settings": describe(settings),
        }


def measure_overhead(name):
    """A generation, and one whose objective calls the policy once in place of an episode."""
    control, optimizer = create_control(TASKS[name]), jaxevo.adaptive(maximize=True)

    def act_once(params, key):
        observation = jax.random.normal(key, control.policy.input_shape)
        statistics = jaxevo.RunningStatistics.from_samples(observation[None])
        return jaxevo.Observed(control.policy(params, observation).sum(), statistics)

    def compile_scan(objective, generations):
        state = optimizer.init(0, control.params)
        return Scanned(lambda state: optimizer.step(state, objective)[0], state, generations)

    runs = {"whole": compile_scan(control.objective, 1), "outside": compile_scan(act_once, 100)}
    seconds = measure_median_seconds(runs)
    return {
        "Task": name,
        "Generation, ms": 1e3 * seconds["whole"],
        "Outside the rollouts, ms": 1e3 * seconds["outside"],
        "Share": f"{seconds['outside'] / seconds['whole']:.2%}",
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    methods = ["adaptive", *GRIDS]
    parser.add_argument("--methods", nargs="+", default=methods, choices=methods)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--step-fraction", type=float, default=1, help="of each task's budget")
    parser.add_argument("--tune", type=int, nargs="?", const=2, help="seeds for each grid point")
    parser.add_argument("--cache", help="a JSON file that keeps the peers' results")
    parser.add_argument("--overhead", action="store_true", help="time a generation instead")
    options = parser.parse_args(arguments)
    print(describe_machine(), end="\n\n")
    if options.overhead:
        return print_table(map(measure_overhead, options.tasks))
    cache = Cache(options.cache)
    return print_table(row for x in options.tasks for row in compare_methods(x, options, cache))


if __name__ == "__main__":
    main()
