"""Inputs for operators that are called alone."""

from functools import partial

import numpy as np

from jaxevo import operators
from tests import laws


def create_context(fitness, crossing=0, scale=1.0, lower=None, upper=None):
    """The first `crossing` members are paired with their neighbours, and the others mutate."""
    member = np.arange(len(fitness), dtype=np.int32)
    mate = np.where(member < crossing, member ^ 1, member)
    limits = (None if x is None else np.asarray(x, np.float32) for x in (scale, lower, upper))
    return operators.Context(np.asarray(fitness, np.float32), mate, member[crossing:], *limits)


def _sample_children(is_crossover, operator, rows, context, count):
    """Return `count` sets of children that only the crossover or the mutation has changed."""

    def create_children(key, rows, context):
        proposed, _ = operator.apply(key, rows, operator.init(rows), context)
        crossed, mutated = (proposed, rows) if is_crossover else (rows, proposed)
        return operators.breed(rows, crossed, mutated, context)

    return laws.sample_over_keys(create_children, count, rows, context)


sample_crossover = partial(_sample_children, True)
sample_mutation = partial(_sample_children, False)


def create_generation(size, genes, failures=0, seed=0):
    """Parents, children and 2N scores. Steps vary widely, and every fourth child is a copy."""
    rng = np.random.default_rng(seed)
    parents = rng.normal(size=(size, genes)) * rng.lognormal(0, 0.7, (size, 1))
    steps = rng.normal(size=(size, genes)) * rng.lognormal(-1, 1, (size, 1))
    steps[3::4] = 0
    fitness = rng.permutation(2 * size) / size
    fitness[rng.choice(2 * size, failures, replace=False)] = np.resize(
        [np.nan, -np.inf, np.inf], failures
    )
    return tuple(x.astype(np.float32) for x in (parents, parents + steps, fitness))


def create_outcome(parents, children, fitness):
    return operators.compare(parents, children, fitness, create_context(np.zeros(len(parents))))
