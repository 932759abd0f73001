"""An optimizer and a problem whose every evaluation is known in advance."""

import numpy as np

import jaxevo
from jaxevo.benchmarking import Problem
from jaxevo.operators import keep_offspring

# The user's own operators, and small ones, so that they compile quickly.
COUNTER = jaxevo.genetic(
    4,
    crossover=lambda key, better, worse: (better + 1, worse + 1),
    mutation=lambda key, genes: genes + 1,
    selection=keep_offspring(),
    scale=1e-20,
)
START = np.zeros(1, np.float32)


def distance(x, target):
    return abs(x[0] - target)


def problem_at(target, **changes):
    return Problem(distance, START, args=(np.float32(target),), **({"optimum": 0} | changes))


class Stepper:
    """A host optimizer that asks for start + 0, 1, 2 and so on, three at a time."""

    def __init__(self, setup):
        self.position = setup.start

    def ask(self):
        return self.position + np.arange(3)[:, None]

    def tell(self, points, scores):
        self.position = points[-1] + 1
