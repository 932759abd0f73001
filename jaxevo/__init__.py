"""A genetic optimizer in JAX: each generation is one compiled XLA program."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxevo import operators as operators
    from jaxevo import problems as problems
    from jaxevo.benchmarking import bench as bench
    from jaxevo.cli.saved_policies import load_policy as load_policy
    from jaxevo.cli.saved_policies import save_policy as save_policy
    from jaxevo.common.running_statistics import Observed as Observed
    from jaxevo.common.running_statistics import RunningStatistics as RunningStatistics
    from jaxevo.core.batches import PerPair as PerPair
    from jaxevo.core.domains import binary as binary
    from jaxevo.core.domains import choice as choice
    from jaxevo.core.domains import integer as integer
    from jaxevo.core.domains import permutation as permutation
    from jaxevo.core.domains import real as real
    from jaxevo.core.state import State as State
    from jaxevo.encodings.adapters import low_rank as low_rank
    from jaxevo.evaluation.workers import Workers as Workers
    from jaxevo.loop import Result as Result
    from jaxevo.loop import maximize as maximize
    from jaxevo.loop import minimize as minimize
    from jaxevo.loop.trial_queue import Trial as Trial
    from jaxevo.loop.trial_queue import TrialQueue as TrialQueue
    from jaxevo.operators import Operator as Operator
    from jaxevo.optimizers.estimate import estimate_memory as estimate_memory
    from jaxevo.optimizers.estimate import find_materialized_leaves as find_materialized_leaves
    from jaxevo.optimizers.niching import niching as niching
    from jaxevo.optimizers.optax_adapter import as_optax as as_optax
    from jaxevo.optimizers.optimizer import Optimizer as Optimizer
    from jaxevo.optimizers.pareto import pareto as pareto
    from jaxevo.optimizers.presets import adaptive as adaptive
    from jaxevo.optimizers.presets import episodic as episodic
    from jaxevo.optimizers.presets import genetic as genetic
    from jaxevo.optimizers.presets import mirrored as mirrored
    from jaxevo.optimizers.presets import published as published
    from jaxevo.storage.states import load as load
    from jaxevo.storage.states import save as save
    from jaxevo.storage.weights import load_weights as load_weights
    from jaxevo.storage.weights import save_weights as save_weights

# Each name is imported on first use, so that `jaxevo --help` does not wait for JAX.
_DEFINING_MODULES = {
    "Observed": "common.running_statistics",
    "Operator": "operators",
    "Optimizer": "optimizers.optimizer",
    "PerPair": "core.batches",
    "Result": "loop",
    "RunningStatistics": "common.running_statistics",
    "State": "core.state",
    "Trial": "loop.trial_queue",
    "TrialQueue": "loop.trial_queue",
    "Workers": "evaluation.workers",
    "adaptive": "optimizers.presets",
    "as_optax": "optimizers.optax_adapter",
    "bench": "benchmarking",
    "binary": "core.domains",
    "choice": "core.domains",
    "episodic": "optimizers.presets",
    "estimate_memory": "optimizers.estimate",
    "find_materialized_leaves": "optimizers.estimate",
    "genetic": "optimizers.presets",
    "integer": "core.domains",
    "load": "storage.states",
    "load_policy": "cli.saved_policies",
    "load_weights": "storage.weights",
    "low_rank": "encodings.adapters",
    "maximize": "loop",
    "minimize": "loop",
    "mirrored": "optimizers.presets",
    "niching": "optimizers.niching",
    "operators": None,
    "pareto": "optimizers.pareto",
    "permutation": "core.domains",
    "problems": None,
    "published": "optimizers.presets",
    "real": "core.domains",
    "save": "storage.states",
    "save_policy": "cli.saved_policies",
    "save_weights": "storage.weights",
}
__all__ = list(_DEFINING_MODULES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'jaxevo' has no attribute {name!r}")
    module = importlib.import_module(f"jaxevo.{_DEFINING_MODULES[name] or name}")
    return getattr(module, name) if _DEFINING_MODULES[name] else module


def __dir__() -> list[str]:
    return __all__
