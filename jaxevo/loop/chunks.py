"""Generations of an objective that JAX can trace, many in each dispatch."""

import itertools
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.common import pytrees
from jaxevo.common.jaxprs import Program, jit_program, move_to_device, trace_program, unwrap_jit
from jaxevo.core.contracts import Members, Scores
from jaxevo.core.members import get_model
from jaxevo.core.state import State
from jaxevo.evaluation.objective import ObjectiveSpec
from jaxevo.evaluation.traced import TracedEvaluator
from jaxevo.kernels.packing import PackedTree, pack_tree, unpack_tree
from jaxevo.kernels.random import wrap_key
from jaxevo.loop.batches import Batch, BatchQueue, get_batch_signature, stack_arrays
from jaxevo.loop.blocks import MAX_BLOCK_LENGTH, BlockedLoop, choose_loop
from jaxevo.loop.convergence import Tolerances
from jaxevo.loop.history import Columns
from jaxevo.loop.runner import Runner
from jaxevo.loop.scalars import convert_scalars
from jaxevo.loop.stopping import EarlyStoppingState
from jaxevo.optimizers.generation import run_generation
from jaxevo.optimizers.optimizer import Optimizer

# With a history column above 64 KiB, a small generation takes XLA:CPU twice the processor time.
_MAX_CHUNK_LENGTH = 2**14 - MAX_BLOCK_LENGTH
_MAX_BATCH_COUNT = 128  # in one chunk
_MAX_PROGRAM_COUNT = 256
_MAX_BATCH_BYTES = 2 << 20
_REUSED_BYTES = 16 << 20  # above about this, freed memory goes back to the operating system


class ChunkRunner(Runner):
    """Runs chunks of generations, and scores single members, with the objective compiled."""

    is_compiled = True

    def __init__(
        self,
        optimizer: Optimizer,
        objective_spec: ObjectiveSpec,
        state: State,
        batch: Batch,
        tolerances: Tolerances,
    ) -> None:
        self._optimizer, self._tolerances = optimizer, tolerances
        objective = unwrap_jit(objective_spec.objective)
        self._objective_spec = objective_spec._replace(objective=objective)

        def trace_objective(args: tuple) -> Program:
            key = wrap_key(state.key)
            return trace_program(self._score_members, state, state.population, key, (*batch, *args))

        args = jax.tree.map(move_to_device, objective_spec.args)
        is_jitted = objective is not objective_spec.objective
        self._args = convert_scalars(args, trace_objective, is_jitted)
        self._strategy = jax.tree.map(move_to_device, optimizer.strategy)
        self._programs: dict[Hashable, tuple[Program, Any]] = {}
        self._offspring_buffer: Array | None = None
        try:
            program = self._get_programs(state, batch)[0]
        except jax.errors.JAXTypeError as error:
            error.add_note("If JAX cannot trace the objective, pass map=map to call it in Python.")
            raise
        self.calls_host, self.has_aux = program.calls_host, objective_spec.has_aux
        self.data = self._args, program.constants  # all arrays that the objective reads

    def run_generations(
        self, state: State, stopping: EarlyStoppingState, batches: BatchQueue, count: int
    ) -> tuple[State, EarlyStoppingState, Columns]:
        first = batches.peek(1)[0]
        count = min(count, _MAX_CHUNK_LENGTH)
        count, stacked = _stack_batches(batches, count) if first else (count, [])
        generation, chunk = self._get_programs(state, first)
        done, after, self._offspring_buffer, stopping, rows = chunk(
            state.replace_constants(frozen=[]),
            self._get_offspring_buffer(state),
            generation,
            pytrees.get_arrays((state.constants.frozen, self._strategy, self._args)),
            stacked,
            stopping,
            np.int32(count),
            np.bool(bool(first) or self.calls_host or state.spec.rescore),
        )
        done, stopping, rows = jax.device_get(jax.block_until_ready((done, stopping, rows)))
        batches.drop(int(done))
        state = after.replace_constants(frozen=state.constants.frozen)
        rows = jax.tree.map(lambda table: table[:done], rows)
        return state, stopping, unpack_tree(rows) if isinstance(rows, PackedTree) else rows

    def _get_offspring_buffer(self, state: State) -> Array | None:
        """Kept between chunks, since remapping it costs a CPU more than a generation does."""
        rows, sharding = state.population.rows, state.spec.sharding
        is_reused = sharding.platform == "cpu" and rows.nbytes > _REUSED_BYTES
        if self._offspring_buffer is None and is_reused and sharding.mesh is None:
            return jnp.empty_like(rows)
        return self._offspring_buffer

    def release_buffers(self) -> None:
        self._offspring_buffer = None

    def get_model(self, state: State, members: Members) -> pytrees.PyTree:
        return get_model(state, members)

    def compute_scores(self, state: State, members: Members, key: Array, batch: Batch) -> Scores:
        args = state, members, key, (*batch, *self._args)
        name = len(members.rows), get_batch_signature(batch), *map(jax.typeof, (members.rows, key))
        name += (members.statistics is None,)
        if name not in self._programs:
            program = trace_program(self._score_members, *args)
            self._programs[name] = program, jit_program(program.code, _call_program, ())
        program, call = self._programs[name]
        return jax.device_get(call(program, pytrees.get_arrays(args)))

    def _create_evaluator(self, args: tuple) -> TracedEvaluator:
        return TracedEvaluator(self._objective_spec._replace(args=args), self._optimizer.chunk_size)

    def _score_members(self, state: State, members: Members, key: Array, args: tuple) -> Scores:
        scores = self._create_evaluator(args).evaluate_members(key, state, [members])
        return scores._replace(aux={}, statistics=None)

    def _get_programs(self, state: State, batch: Batch) -> tuple[Program, Any]:
        def generation(state: State, fixed: tuple, batch: Batch) -> tuple[State, dict, Array]:
            frozen, strategy, args = fixed
            state, evaluator = state.replace_constants(frozen=frozen), self._create_evaluator(args)
            state, info, candidates, scores = run_generation(strategy, evaluator, state, batch)
            info = self._tolerances.add_reports(state, strategy, scores, info)
            return state.replace_constants(frozen=[]), info, candidates.rows

        name = get_batch_signature(batch), state.spec
        if name not in self._programs:
            if len(self._programs) > _MAX_PROGRAM_COUNT:  # batches that hold text are all different
                self._programs.clear()
            fixed = state.constants.frozen, self._strategy, self._args
            state = state.replace_constants(frozen=[])
            program = trace_program(generation, state, fixed, batch)
            loop = choose_loop(state, program, _get_batch_capacity(batch))
            chunk = partial(jit_program(program.code, _run_chunk, (0, 1)), loop=loop)
            self._programs[name] = program, chunk
        return self._programs[name]


def _get_batch_capacity(batch: Batch) -> int:
    """How many such batches one chunk holds."""
    size = sum(array.nbytes for array in pytrees.get_arrays(batch))
    return max(1, min(_MAX_BATCH_COUNT, _MAX_BATCH_BYTES // max(size, 1)))


def _stack_batches(batches: BatchQueue, count: int) -> tuple[int, list[Any]]:
    """The next batches with one signature, padded to a length that depends only on that."""
    first = batches.peek(1)[0]
    capacity, expected = _get_batch_capacity(first), get_batch_signature(first)
    matching = itertools.takewhile(
        lambda batch: get_batch_signature(batch) == expected, batches.peek(min(count, capacity))
    )
    group = list(matching)
    return len(group), stack_arrays(group, capacity)


_write_row = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def _call_program(program: Program, arrays: list[Array]) -> Any:
    return program(arrays)


def _run_chunk(
    state: State,
    offspring_buffer: Array | None,
    generation: Program,
    fixed: list[Array],
    batches: list[Array],
    stopping: EarlyStoppingState,
    count: Array,
    can_have_outage: Array,
    loop: BlockedLoop,
) -> tuple[Array, State, Array | None, EarlyStoppingState, PackedTree | dict[str, Array]]:
    """The count is traced, so one program runs every chunk, and rounds alike in all of them."""

    def step(state: State, index: Array | int) -> tuple[State, dict[str, Array], Array]:
        return generation(state, fixed, [stacked[index] for stacked in batches])

    def create_row(info: dict[str, Array]) -> Any:
        return pack_tree(info) if loop.packs_reports else info

    def should_continue(carry: tuple) -> Array:
        index, state, stopping = carry
        return (index < count) & ~stopping.should_stop(state)

    def body(carry: tuple, outputs: tuple) -> tuple[tuple, tuple]:
        index, state, stopping = carry
        state, info, children = step(state, index)
        rows = jax.tree.map(partial(_write_row, index=index), outputs[0], create_row(info))
        # A fixed objective that has given a finite score only fails where it is infeasible.
        is_outage = info["failures"] == state.candidate_count
        is_outage &= can_have_outage | jnp.isinf(state.best.score)
        stopping = stopping.update(state, is_outage, info)
        return (index + 1, state, stopping), (rows, None if offspring_buffer is None else children)

    row = jax.eval_shape(lambda state: create_row(step(state, 0)[1]), state)
    row_count = _MAX_CHUNK_LENGTH + MAX_BLOCK_LENGTH  # The last block may write past `count`.
    rows = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape), x.dtype), row)
    stopping, rows = state.spec.sharding.replicate_tree((stopping, rows))
    carry, outputs = (jnp.int32(0), state, stopping), (rows, offspring_buffer)
    (done, state, stopping), outputs = loop.run(should_continue, body, carry, outputs)
    return done, state.spec.sharding.shard_state(state), outputs[1], stopping, outputs[0]
