"""Validate the arguments of `minimize`, which `call` holds by name."""

import builtins
from types import SimpleNamespace
from typing import Any

from jaxevo.common import validation
from jaxevo.core.batches import check_per_pair
from jaxevo.core.state import State
from jaxevo.evaluation.workers import Workers
from jaxevo.optimizers import presets
from jaxevo.optimizers.optimizer import VECTOR_DIRECTION_MESSAGE, Optimizer
from jaxevo.optimizers.workload import Workload
from jaxevo.strategies.surrogate import SurrogateStrategy


def describe_workload(call: SimpleNamespace, evaluation_limit: float) -> Workload:
    # `Workers` starts the calls of later generations too, so small ones keep it busy.
    is_parallel = call.map not in (None, builtins.map) and not isinstance(call.map, Workers)
    is_parallel |= call.batched
    counts_generations = call.generations is not None or call.patience is not None
    return Workload(call.map is not None, evaluation_limit, not (is_parallel or counts_generations))


def check_options(call: SimpleNamespace) -> None:
    """Validate the arguments that need no objective, and convert the counts to integers."""
    call.every = validation.check_count("every", call.every)
    if call.checkpoint_every is not None:
        call.checkpoint_every = validation.check_count("checkpoint_every", call.checkpoint_every)
        if call.checkpoint_dir is None:
            raise ValueError("checkpoint_every needs a checkpoint_dir to save in.")
    for name in ("validate", "callback", "map"):
        function = getattr(call, name)
        is_workers = name == "map" and isinstance(function, Workers)
        if function is not None and not callable(function) and not is_workers:
            raise TypeError(f"{name} must be a function, but it is {function!r}.")
    if not isinstance(args := call.args, tuple | list):
        raise TypeError(f"args must be a tuple, not a {type(args).__name__}: write args=(value,).")
    check_per_pair(args, is_paired=False)
    if call.map is Workers:
        raise TypeError("map must be an instance: write map=jaxevo.Workers().")
    if call.map is not None and call.batched:
        raise ValueError("map scores one member at a time, so it cannot go with batched=True.")
    if not callable(call.progress):
        validation.check_choice("progress", call.progress, (True, False, None))


def check_search_options(call: SimpleNamespace, optimizer: Optimizer, is_noisy: bool) -> None:
    """Refuse the arguments that the optimizer's search cannot serve."""
    strategy = optimizer.strategy
    if isinstance(strategy, SurrogateStrategy) and is_noisy:
        raise ValueError(
            "surrogate=True needs a fixed objective, without batches, a key or RunningStatistics."
        )
    if not strategy.has_solutions:
        return
    names = ["validate", "fitness_tolerance"]
    names += [] if strategy.get_objective_signs() is None else ["target"]
    for name in names + ([] if strategy.reports_improvement else ["patience"]):
        if getattr(call, name) is not None:
            raise ValueError(f"{name} needs one best score, but the optimizer finds a set.")
    if optimizer.rescore is None and is_noisy:
        raise ValueError(
            "A set of solutions would keep the luckiest draws of a noisy objective, so batches, a "
            "key parameter and RunningStatistics are refused. Average over fixed draws instead."
        )


def needs_fixed_objective(optimizer: Optimizer) -> bool:
    return optimizer.strategy.has_solutions or isinstance(optimizer.strategy, SurrogateStrategy)


def resolve_optimizer(optimizer: Any, state: Any, maximize: bool) -> Optimizer:
    """The optimizer with the direction `maximize`, which it and `state` must not contradict."""
    optimizer = presets.adaptive() if optimizer is None else optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be made by a call such as jaxevo.adaptive(), but it is {optimizer!r}."
        )
    if not isinstance(state, State | None):
        raise TypeError(f"state must be a State, such as result.state, not {type(state).__name__}.")
    if maximize and optimizer.strategy.get_objective_signs() is not None:
        raise ValueError(VECTOR_DIRECTION_MESSAGE)
    stored = state.spec.maximize if state and state.spec.objective_signs is None else None
    for name, flag in (("optimizer", optimizer.maximize), ("state", stored)):
        if flag not in (None, maximize):
            function = "maximize" if flag else "minimize"
            raise ValueError(f"{name} has maximize={flag}, so call jaxevo.{function} with it.")
    return optimizer.replace(maximize=maximize)
