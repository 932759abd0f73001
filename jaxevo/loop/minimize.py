"""`minimize` and `maximize`: check the arguments, create the first state, and drive the run."""

import contextlib
import functools
import inspect
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxevo.common import validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.batches import check_per_pair
from jaxevo.core.members import get_host_models
from jaxevo.core.observations import has_running_statistics
from jaxevo.core.state import State
from jaxevo.evaluation.constraints import parse_constraints
from jaxevo.evaluation.host import count_host_constraints
from jaxevo.evaluation.host_calls import Map
from jaxevo.evaluation.objective import Objective, ObjectiveSpec, find_key_position, resolve_rescore
from jaxevo.evaluation.workers import Workers
from jaxevo.loop.batches import BatchQueue
from jaxevo.loop.budget import update_budget
from jaxevo.loop.chunks import ChunkRunner
from jaxevo.loop.continuation import continue_state
from jaxevo.loop.driver import drive_run
from jaxevo.loop.fingerprints import describe_origin, describe_state
from jaxevo.loop.host_runner import HostRunner
from jaxevo.loop.options import (
    check_options,
    check_search_options,
    describe_workload,
    needs_fixed_objective,
    resolve_optimizer,
)
from jaxevo.loop.progress import Progress, open_progress_display
from jaxevo.loop.result import Result
from jaxevo.loop.run_state import Run
from jaxevo.loop.signals import SignalHandler
from jaxevo.loop.staleness import check_given_state
from jaxevo.loop.stopping import parse_stop_criteria
from jaxevo.optimizers.episodes import detect_episodes
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.precision import call_in_scope, capture_x64_setting


def minimize(
    objective: Objective,
    params: PyTree,
    optimizer: Optimizer | None = None,
    *,
    key: ArrayLike | None = None,
    generations: int | None = None,
    evaluations: int | None = None,
    target: float | None = None,
    patience: int | None = None,
    seconds: float | None = None,
    fitness_tolerance: float | None = None,
    parameter_tolerance: float | None = None,
    args: Sequence[Any] = (),
    constraints: Any = None,
    batches: Any = None,
    validate: Callable[[PyTree], Any] | None = None,
    callback: Callable[[Result], Any] | None = None,
    every: int = 10,
    has_aux: bool = False,
    batched: bool = False,
    map: Map | Workers | None = None,
    state: State | None = None,
    progress: bool | Callable[[Progress], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
) -> Result:
    """Search for the parameters with the lowest score, until the first limit is reached.

    >>> import jax.numpy as jnp, jaxevo
    >>> result = jaxevo.minimize(lambda x: x @ x, jnp.ones(3), key=0, generations=20)
    >>> result.stop_reason, result.fitness < 3
    ('generations', True)

    Args:
        objective: `objective(params, *args)` scores one member, or with `batches`,
            `objective(params, batch, *args)`. A parameter named `key` that has no default and
            that those leave open gets a fresh key each generation, the same for all members.
        params: The model to start from: any pytree.
        optimizer: By default, `adaptive()`.
        key: A JAX random key or an integer seed. It is required unless `state` is given.
        generations: Stop after this many generations.
        evaluations: Never score more members than this.
        target: Stop once the best fitness is this good.
        patience: Stop after this many generations without a better fitness, or validation.
        seconds: Stop after this much time.
        fitness_tolerance: Stop once the best fitness has stayed within this amount for
            10 + 30 D / N generations, and the median candidate is within it of the best.
        parameter_tolerance: Stop once the search's standard deviation in every gene is at most
            this fraction of the gene's scale.
        args: Fixed arguments of the objective.
        constraints: `constraints(params)` gives values that must all be <= 0. It may also be a
            constraint of `scipy.optimize`, or a list of any of these. See docs/constraints.md.
        batches: A sequence or a loader, which gives one batch for each generation, or for each
            pair of `mirrored`, and starts again after its last. An exhausted iterator ends the run.
        validate: `validate(params)` scores the best member on held-out data, in the objective's
            direction. It then decides `patience` and `Result.best`.
        callback: `callback(result_so_far)`. It stops the run by returning True.
        every: The generations between calls of `validate` and `callback`.
        has_aux: The objective returns `(fitness, auxiliaries)`. The best member's scalar
            auxiliaries go into the history.
        batched: The objective scores stacked members at once.
        map: For an objective that JAX cannot trace: Python's `map`, an executor's, or
            `Workers()`. The objective then gets NumPy members in the dtypes of `params`, float64
            included, and one for which it raises counts as failed.
        state: Continue from an earlier `Result.state`. The limits count from there.
        progress: Whether to show progress: a bar on a terminal, and elsewhere a line at intervals.
            By default, only on a terminal. A function gets a `Progress`, with the history so far,
            about twice a second. Unlike `callback`, it copies no state and cannot stop the run.
        checkpoint_dir: Save the run in this directory, and resume from what is there. With
            `map`, it also gets a log of every evaluation.
        checkpoint_every: The generations between saves. By default, saves are timed.
    """
    return _optimize(SimpleNamespace(**locals()), is_maximizing=False)


@functools.wraps(minimize, assigned=())  # for the signature in help()
def maximize(
    objective: Objective, params: PyTree, optimizer: Optimizer | None = None, **options: Any
) -> Result:
    """`minimize` for the highest score. It takes the same arguments."""
    bound = inspect.signature(minimize).bind(objective, params, optimizer, **options)
    bound.apply_defaults()
    return _optimize(SimpleNamespace(**bound.arguments), is_maximizing=True)


def _optimize(call: SimpleNamespace, is_maximizing: bool) -> Result:
    """`call` holds the arguments of `minimize`."""
    start_time, state, map, directory = time.monotonic(), call.state, call.map, call.checkpoint_dir
    optimizer = resolve_optimizer(call.optimizer, state, is_maximizing)
    criteria = parse_stop_criteria(vars(call), is_maximizing)
    if criteria.are_absent and call.callback is None and not isinstance(call.batches, Iterator):
        raise ValueError(
            "Say when to stop: generations, evaluations, target, patience, seconds or a tolerance."
        )
    check_options(call)
    key: Any = validation.parse_key(call.key) if state is None else None
    if directory is not None:
        from jaxevo.loop.checkpointing import select_search  # orbax is slow to import

        optimizer = select_search(optimizer, directory) if state is None else optimizer

    # A host objective's genes and scores are float64 whatever the caller's JAX settings are, so the
    # run enables x64, and restores the caller's setting around each call of the caller's code.
    user_scope = contextlib.nullcontext if map is None else capture_x64_setting()
    signals = SignalHandler(signal.SIGINT, *([] if directory is None else [signal.SIGTERM]))
    constraints = parse_constraints(call.constraints)
    objective_spec = ObjectiveSpec(
        call.objective, tuple(call.args), call.has_aux, call.batched, constraints
    )
    has_batches = call.batches is not None
    has_key = find_key_position(call.objective, has_batches + len(call.args)) is not None
    has_statistics = has_running_statistics(call.params)
    is_random = has_key or has_batches
    check_search_options(call, optimizer, is_random or has_statistics)
    optimizer = optimizer.replace(workload=describe_workload(call, criteria.evaluations))
    validate = call.validate and call_in_scope(user_scope, call.validate)
    callback = call.callback and call_in_scope(user_scope, call.callback)

    def create_first_state(optimizer: Optimizer) -> State:
        if constraints is None or map is None:
            return optimizer.init(key, call.params, constraints=constraints)
        unconstrained = optimizer.init(key, call.params)
        models = get_host_models(unconstrained, unconstrained.population)
        with user_scope():
            count = count_host_constraints(constraints, map, models)
        return optimizer.init(key, call.params, constraints=count)

    def create_run(rescore: bool | None) -> Run:
        if state is None:
            first = create_first_state(optimizer.replace(rescore=rescore))
        else:
            first = continue_state(state, call.params, optimizer.specialize(state))
        chosen, params = optimizer.specialize(first), call.params if state is None else None
        is_paired = first.spec.rescore and map is None and not call.batched
        pair_count = first.pair_count if is_paired else 0
        queue = BatchQueue(call.batches, signals, user_scope, int(first.generation), pair_count)
        check_per_pair(queue.latest, pair_count > 0)
        if map is None:
            runner = ChunkRunner(chosen, objective_spec, first, queue.latest, criteria.tolerances)
        else:
            arguments = objective_spec, first.spec, map, signals, user_scope, criteria.tolerances
            runner = HostRunner(chosen.strategy, *arguments)
            stack.callback(runner.evaluator.scheduler.dispatcher.close)
        may_vary = is_random or (first.observations is not None and first.spec.rescore)
        return Run(first, chosen, runner, queue, criteria, validate, may_vary, start_time, params)

    with contextlib.ExitStack() as stack:
        if map is not None:
            stack.enter_context(jax.enable_x64(True))
        if state is None and has_batches:
            optimizer = optimizer.replace(is_episodic=False)
        elif state is None:
            optimizer = detect_episodes(optimizer, call.params, objective_spec, map is None)
        is_automatic = state is None and optimizer.rescore is None
        is_automatic &= not needs_fixed_objective(optimizer)
        run = create_run(resolve_rescore(optimizer.rescore, is_random or has_statistics))
        if is_automatic and map is None and run.runner.calls_host and not run.is_random:
            del run  # Only the trace shows a host callback, whose scores may be noisy.
            run = create_run(True)
        checkpointer = None
        if directory is not None:
            from jaxevo.loop.checkpointing import Checkpointer

            origin = describe_origin(key, call.params) if state is None else describe_state(state)
            checkpointer = Checkpointer(directory, run, origin, call.checkpoint_every)
            stack.enter_context(checkpointer.directory.lock())
        is_resumed = bool(checkpointer and checkpointer.resume())
        if not is_resumed:
            run.batches.seek_after_state(run.generation)
            check_given_state(run)
        update_budget(run, may_shrink=is_resumed)
        with signals, open_progress_display(call.progress) as update_progress:
            update_progress = update_progress and call_in_scope(user_scope, update_progress)
            return drive_run(run, callback, call.every, checkpointer, signals, update_progress)
