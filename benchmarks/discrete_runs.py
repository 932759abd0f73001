"""Run one compiled search of typed leaves for several seeds, for the discrete benchmarks."""

import time

import jax
import numpy as np


def run_seeds(optimizer, objective, params, budgets, seed_count, target=None, batched=False):
    """The best fitness for each seed and budget, and the evaluations per CPU second.

    A run ends early once its fitness equals `target`. The rate leaves out compilation.
    """
    optimizer = optimizer.replace(rescore=False)

    def advance(state, generations):
        def should_continue(state):
            return (state.generation < generations) & (optimizer.best(state)[1] != target)

        def step(state):
            return optimizer.step(state, objective, batched=batched)[0]

        return jax.lax.while_loop(should_continue, step, state)

    target = np.nan if target is None else target
    states = [optimizer.init(seed, params) for seed in range(seed_count)]
    advance, size = jax.jit(advance).lower(states[0], 0).compile(), len(states[0].fitness)
    scores, evaluations, started = [], 0, time.process_time()
    for state in states:
        scores.append([])
        for budget in budgets:
            state = advance(state, budget // size)
            scores[-1].append(float(optimizer.best(state)[1]))
        evaluations += state.read_evaluation_count()
    return np.array(scores), evaluations / (time.process_time() - started)
