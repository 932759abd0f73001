"""The most valuable selection of 100 random items that fits a capacity, for knapsack.toml."""

import numpy as np

import jaxevo

VALUES, WEIGHTS = np.random.default_rng(0).integers(1, 100, (2, 100))
CAPACITY = WEIGHTS.sum() // 2

space = jaxevo.binary(len(VALUES))


def compute_value(is_selected):
    return (is_selected * VALUES).sum()


def compute_excess_weight(is_selected):
    return (is_selected * WEIGHTS).sum() - CAPACITY
