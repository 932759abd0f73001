"""Algorithms 3 and 6 in plain NumPy, line by line, as docs/algorithms.md reads them.

Lower fitness is better, and a score that is not finite is a failure. Nothing here uses jaxevo.
"""

import math

import numpy as np


def replace_failures(fitness):
    return np.where(np.isfinite(fitness), fitness, np.inf)


def split_and_pair(rng, fitness):
    """Algorithm 3, lines 1 to 4: the pairs, as (better, worse), and the mutants."""
    size = len(fitness)
    order = rng.permutation(size)  # line 1
    crossing = size // 2 - size // 2 % 2
    group, mutants = order[:crossing], order[crossing:]
    scores = replace_failures(fitness)  # line 2
    ranked = sorted(group, key=lambda member: scores[member])  # line 3
    return list(zip(ranked[: crossing // 2], ranked[crossing // 2 :], strict=True)), mutants


def sample_gene(rng, reset, lower, upper):
    """Algorithm 3, line 19."""
    if math.isfinite(lower) and math.isfinite(upper) and reset != "normal":
        return rng.uniform(lower, upper)
    value = rng.uniform(-1, 1) if reset == "uniform" else rng.normal(-1, 1)
    while not lower <= value <= upper:
        value = 2 * (lower if value < lower else upper) - value
    return value


def create_offspring(
    rng, parents, fitness, p_crossover=0.8, p_mutation=None, reset=None, lower=-np.inf, upper=np.inf
):
    """Algorithm 3. Child i comes from member i."""
    genes = parents.shape[1]
    if p_mutation is None:
        p_mutation = min(0.2, 8 / genes)
    children = parents.copy()
    pairs, mutants = split_and_pair(rng, fitness)  # lines 1 to 4
    for better, worse in pairs:  # line 5
        if rng.random() <= p_crossover:  # line 6
            sequence = rng.integers(0, 2, genes)  # line 7
            for gene in range(genes):  # line 8
                if sequence[gene] == 1:  # line 9
                    children[better, gene] = parents[worse, gene]  # line 10
                    children[worse, gene] = parents[better, gene]
    for member in mutants:  # line 16
        for gene in range(genes):  # line 17
            if rng.random() <= p_mutation:  # line 18
                children[member, gene] = sample_gene(rng, reset, lower, upper)  # line 19
    return children  # lines 23 and 24: all N offspring are kept


def compute_improvement_rate(parent, child, parent_fitness, child_fitness):
    """Eq. 16."""
    step = math.dist(parent, child)
    if step == 0 or not (math.isfinite(parent_fitness) and math.isfinite(child_fitness)):
        return 0.0
    return (float(parent_fitness) - float(child_fitness)) / step


def compute_distance(merged, fitness, n, metric):
    """Eq. 18."""
    to_all = np.linalg.norm(merged - merged[n], axis=1)
    if metric == "best":
        return to_all[np.argmin(fitness)]
    to_others = np.delete(to_all, n)
    return to_others.min() if metric == "nearest" else math.sqrt(np.mean(to_others**2))


def compute_extrema(fitness, distance):
    is_finite = np.isfinite(fitness)
    if not is_finite.any():
        return None
    return [float(end(each[is_finite])) for each in (fitness, distance) for end in (np.min, np.max)]


def compute_weighted_fitness(alpha, fitness, distance, extrema):
    if not math.isfinite(fitness):
        return math.inf
    f_min, f_max, dis_min, dis_max = extrema
    fitness_term = (fitness - f_min) / (f_max - f_min) if f_max > f_min else 0.0
    distance_term = (dis_max - distance) / (dis_max - dis_min) if dis_max > dis_min else 0.0
    return alpha * fitness_term + (1 - alpha) * distance_term


def select_by_weighted_fitness(rng, a, b, weighted):
    """Eq. 20."""
    if weighted[a] == weighted[b]:
        return a if rng.random() < 0.5 else b
    return a if weighted[a] < weighted[b] else b


def select_by_improvement(rng, e, f, improvement, fitness):
    """Eq. 21."""
    if math.isfinite(fitness[e]) != math.isfinite(fitness[f]):
        return e if math.isfinite(fitness[e]) else f
    if improvement[e] == improvement[f]:
        return e if rng.random() < 0.5 else f
    return e if improvement[e] > improvement[f] else f


def measure_members(parents, children, fitness, metric="pairwise"):
    """Algorithm 6, lines 2 to 10: fitness, Impr and Dis of the merged members, parents first."""
    size = len(parents)
    fitness = replace_failures(np.asarray(fitness, float))
    improvement = np.zeros(2 * size)  # line 3
    for n in range(size):  # line 2
        improvement[size + n] = compute_improvement_rate(
            parents[n], children[n], fitness[n], fitness[size + n]
        )
    merged = np.concatenate([parents, children]).astype(float)  # line 6, Eq. 17
    distance = np.zeros(2 * size)
    for n in range(2 * size):  # line 8
        distance[n] = compute_distance(merged, fitness, n, metric)  # line 9
    return fitness, improvement, distance


def sample_quotas(rng, size):
    """Algorithm 6, line 11."""
    k1 = rng.integers(1, size, endpoint=True)
    k2 = rng.integers(1, size - k1, endpoint=True) if k1 < size else 0
    return k1, k2, size - k1 - k2


def sample_unflagged_pair(rng, k1, flag):
    """Algorithm 6, lines 19 and 29."""
    while True:
        a, b = (k1 + int(rng.random() * (len(flag) - k1)) for _ in range(2))
        if a != b and not flag[a] and not flag[b]:
            return a, b


def select_survivors(rng, fitness, improvement, distance, k1, k2):
    """The N survivors, as indices of the merged members. The paper numbers two loops from 12."""
    size, extrema = len(fitness) // 2, compute_extrema(fitness, distance)
    survivors = []  # line 1
    order = np.argsort(fitness, kind="stable")  # line 7
    fitness, improvement, distance = (x[order].tolist() for x in (fitness, improvement, distance))
    for n in range(k1):  # the fitness criterion
        survivors.append(n)

    weighted, flag = [None] * (2 * size), [None] * (2 * size)
    for n in range(k1, 2 * size):  # line 12
        alpha = rng.normal(0.9, 0.05)  # line 13
        alpha = min(max(alpha, 0.8), 1.0)  # line 14
        weighted[n] = compute_weighted_fitness(alpha, fitness[n], distance[n], extrema)  # line 15
        flag[n] = 0  # line 16

    for _ in range(k1, k1 + k2):  # line 18, the diversity criterion
        a, b = sample_unflagged_pair(rng, k1, flag)  # line 19
        winner = select_by_weighted_fitness(rng, a, b, weighted)  # line 20
        survivors.append(winner)  # line 21
        flag[winner] = 1  # lines 22 to 26

    for _ in range(k1 + k2, size):  # line 28, the improvement rate criterion
        e, f = sample_unflagged_pair(rng, k1, flag)  # line 29
        winner = select_by_improvement(rng, e, f, improvement, fitness)  # line 30
        survivors.append(winner)  # line 31
        flag[winner] = 1  # lines 32 to 36
    return order[survivors]
