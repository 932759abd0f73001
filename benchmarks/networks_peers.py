"""What benchmarks.networks and benchmarks.control share: the runs of jaxevo and of evosax."""

import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax.algorithms import Open_ES, SimpleGA

import jaxevo

TUNING_SEED = 100  # tuning counts up from here, and published runs from 0
CHECKS = 40  # how often a run's answer is looked at


class Task(NamedTuple):
    name: str
    problem: Callable[[int], Any]  # from a seed: the starting weights, and any batches
    objective: Callable  # `(params, batch)` if the problem has batches, or else `(params, key)`
    validate: Callable  # higher is better; it picks the peers' settings and answers
    test: Callable
    evaluations: int
    maximize: bool = False
    chunk_size: int | None = None


def run_jaxevo(task, seed, optimizer=None, watch=None):
    """The model that `minimize` or `maximize` returns. `watch(evaluations, model)` sees the way."""
    problem, optimizer = task.problem(seed), optimizer or jaxevo.adaptive()
    result = (jaxevo.maximize if task.maximize else jaxevo.minimize)(
        task.objective,
        problem.params,
        optimizer.replace(chunk_size=task.chunk_size),
        key=seed,
        evaluations=task.evaluations,
        batches=getattr(problem, "batches", None),
        callback=watch and (lambda so_far: watch(so_far.evaluations, so_far.best)),
        every=20,
    )
    return result.best


def _build(peer, params, size, generations, settings):
    """The evosax algorithm and its parameters. The settings are traced, to compile only once."""
    sigma = optax.linear_schedule(
        settings["sigma"], settings["sigma"] * settings["end"], generations
    )
    if peer == "OpenES":
        adam = optax.adam(optax.cosine_decay_schedule(settings["rate"], generations))
        algorithm = Open_ES(size, params, optimizer=adam, std_schedule=sigma)
        return algorithm, algorithm.default_params
    algorithm = SimpleGA(size, params, std_schedule=sigma)
    algorithm.elite_ratio = 0.25
    return algorithm, algorithm.default_params.replace(crossover_rate=settings["crossover"])


@functools.cache
def _programs(peer, task, size):
    build = functools.partial(_build, peer, task.problem(0).params, size, task.evaluations // size)

    def start(key, params, settings):
        algorithm, parameters = build(settings)
        if peer == "OpenES":
            return algorithm.init(key, params, parameters)
        copies = jax.tree.map(lambda leaf: jnp.stack([leaf] * size), params)
        return algorithm.init(key, copies, jnp.zeros(size), parameters)

    def generation(state, key, batch, settings):
        algorithm, parameters = build(settings)
        key, key_ask, key_score, key_tell = jax.random.split(key, 4)
        candidates, state = algorithm.ask(key_ask, state, parameters)

        def score(params):
            return task.objective(params, key_score if batch is None else batch)

        scores = jax.lax.map(score, candidates, batch_size=None if task.chunk_size == 1 else size)
        costs = -scores if task.maximize else scores
        return algorithm.tell(key_tell, candidates, costs, state, parameters)[0], key

    def answers(state, settings):
        algorithm = build(settings)[0]
        if peer == "OpenES":
            return [algorithm.get_mean(state)]
        mean = jax.tree.map(lambda leaf: leaf.mean(0), algorithm.get_population(state))
        return [algorithm.get_best_solution(state), mean]

    return jax.jit(start), jax.jit(generation, donate_argnums=0), jax.jit(answers)


def run_peer(peer, settings, task, seed, watch=None):
    """OpenES's mean, or whichever of SimpleGA's best member and its mean validates better."""
    settings = dict(settings)
    size, problem = settings.pop("size"), task.problem(seed)
    start, generation, answers = _programs(peer, task, size)
    batches, key = getattr(problem, "batches", None), jax.random.key(seed)
    state, generations = start(key, problem.params, settings), task.evaluations // size

    def answer():
        models = answers(state, settings)
        return max(models, key=task.validate) if len(models) > 1 else models[0]

    for index in range(generations):
        state, key = generation(state, key, batches and batches[index], settings)
        is_due = (index + 1) % max(generations // CHECKS, 1) == 0
        if watch and is_due:
            watch((index + 1) * size, answer())
    return answer()


class Cache:
    """Results kept in a JSON file, if one is named, so that the peers need to run only once."""

    def __init__(self, path):
        self.path = path and Path(path)
        self.known = json.loads(self.path.read_text()) if path and self.path.exists() else {}

    def __call__(self, name, compute):
        name = json.dumps(name, sort_keys=True)
        if name not in self.known:
            self.known[name] = compute()
            if self.path:
                self.path.write_text(json.dumps(self.known))
        return self.known[name]


def tune(peer, task, first, stages, seeds, cache):
    """Search each stage's grid in turn, with the other settings at their best so far."""

    def score(settings):
        def once(seed):
            name = ["tuning", task.name, task.evaluations, peer, settings, seed]
            return cache(name, lambda: float(task.validate(run_peer(peer, settings, task, seed))))

        return np.mean([once(TUNING_SEED + seed) for seed in range(seeds)])

    best = first
    for grid in stages:
        points = itertools.product(*grid.values())
        best = max((best | dict(zip(grid, point, strict=True)) for point in points), key=score)
    return best


def describe(settings):
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def summary(scores, form):
    """The median, with the least and the most."""
    return f"{np.median(scores):{form}} ({min(scores):{form}} to {max(scores):{form}})"
