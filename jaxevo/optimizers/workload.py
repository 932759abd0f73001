"""What `minimize` knows about the cost of a run before it starts. It never reads the clock."""

import math
from typing import NamedTuple


class Workload(NamedTuple):
    is_host: bool = False  # whether the objective runs through `map`
    evaluation_limit: float = math.inf
    # Whether smaller generations cost nothing: no limit counts generations, and no executor or
    # batched objective scores a generation in parallel.
    allows_small_generations: bool = False
