"""Evaluate members with an objective that JAX traces: in chunks, each shared among the devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.common import validation
from jaxevo.core.contracts import Batch, Members, Scores
from jaxevo.core.low_rank import LowRankArray
from jaxevo.core.observations import create_empty_statistics, merge_statistics, reduce_observed
from jaxevo.core.state import State
from jaxevo.evaluation.low_rank import LowRankProgram
from jaxevo.evaluation.objective import ObjectiveSpec
from jaxevo.evaluation.scorers import create_scorer, factor_first_member, is_flat_model
from jaxevo.kernels.population import take_rows

# The bytes of decoded members in one chunk: a CPU's cache, or a small part of device memory.
_CHUNK_BYTES_ON_CPU, _CHUNK_BYTES_ON_ACCELERATOR = 2**23, 2**31
# Members that share the weights read all of them again in each chunk. So a chunk's activations may
# take a multiple of the weights' bytes, within a range.
_ACTIVATION_LIMITS_ON_CPU, _ACTIVATION_LIMITS_ON_ACCELERATOR = (1, 2**25, 2**31), (3, 2**31, 2**33)


@dataclasses.dataclass(frozen=True)
class TracedEvaluator:
    objective_spec: ObjectiveSpec
    chunk_size: int | None

    def evaluate_members(
        self, key: Array, state: State, groups: list[Members], batch: Batch = ()
    ) -> Scores:
        """All members of a pair, or else all members, get one key. At most `chunk_size` are
        evaluated at a time.
        """
        inputs = key, state, groups, (*batch, *self.objective_spec.args)
        with state.spec.sharding.use_auto_axes(inputs) as (key, state, groups, args):
            states = (state.replace_strategy(population=members) for members in groups)
            scores = [self._evaluate_population(key, each, args) for each in states]
        scores = state.spec.sharding.replicate_tree(scores)
        return scores[0] if len(scores) == 1 else _concatenate_scores(scores)

    def _evaluate_population(self, key: Array, state: State, args: tuple) -> Scores:
        rows, sharding, is_flat = state.population.rows, state.spec.sharding, is_flat_model(state)
        scorer = create_scorer(self.objective_spec._replace(args=args), key, state)

        def evaluate_chunk(rows: Array, start: Array | int = 0) -> Scores:
            if state.spec.encoding.has_genes:
                rows = sharding.shard_for_evaluation(rows, is_flat)
            else:
                rows = sharding.shard_members(rows)
            scores = scorer.score_rows(rows)
            if scores.statistics is not None:
                is_used = jnp.isfinite(scores.fitness) & (jnp.arange(len(rows)) < size - start)
                scores = scores._replace(
                    statistics=reduce_observed(state, scores.statistics, is_used)
                )
            return sharding.replicate_tree(scores)

        def evaluate_from(merged: Any, start: Array) -> tuple[Any, Scores]:
            # The last row pads the last chunk, so that one program serves any number of rows.
            indices = jnp.minimum(start + jnp.arange(width), size - 1)
            scores = evaluate_chunk(take_rows(rows, indices), start)
            return merge_statistics(merged, scores.statistics), scores._replace(statistics=None)

        size, device_count = len(rows), sharding.count_evaluation_devices(is_flat)
        # A batched objective may need the entire population, so it is only chunked on request.
        default_width = get_default_chunk_size(state, scorer.program)
        max_width = self.chunk_size or (size if self.objective_spec.batched else default_width)
        chunk_count = -(-size // (device_count * max(1, max_width // device_count)))
        width = device_count * -(-size // (chunk_count * device_count))
        if width == size:
            return evaluate_chunk(rows)
        starts = jnp.arange(0, size, width)
        empty = state.observations and create_empty_statistics(state.observations.current)
        scan = lax.scan if validation.is_traced(starts, rows) else _scan_eagerly
        statistics, chunks = scan(evaluate_from, empty, starts)
        scores = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], chunks)
        return scores._replace(statistics=statistics)


def _scan_eagerly(function: Callable[..., Any], carry: Any, inputs: Array) -> tuple[Any, Any]:
    """Outside `jit`, `lax.scan` would compile again at each call."""
    outputs = []
    for value in inputs:
        carry, output = function(carry, value)
        outputs.append(output)
    return carry, jax.tree.map(lambda *each: jnp.stack(each), *outputs)


def count_decoded_bytes(state: State) -> int:
    """The bytes of one member while it is evaluated, beyond its row of the population."""
    rows, leaves, is_flat = state.population.rows, state.spec.layout.searched, is_flat_model(state)
    if (factored := factor_first_member(state)) is not None:
        own = ((x.left, x.right) if isinstance(x, LowRankArray) else x for x in factored)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves([*own]))
    is_view = is_flat and rows.dtype == leaves[0].dtype
    decoded = 0 if is_view else sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    is_padded = rows.shape[-1] > state.spec.gene_count
    is_exchanged = is_padded or state.spec.sharding.count_evaluation_devices(is_flat) > 1
    return decoded + (3 * rows.shape[-1] * rows.dtype.itemsize if is_exchanged else 0)


def get_default_chunk_size(state: State, program: LowRankProgram | None = None) -> int:
    """As many members as fit a CPU's cache, or a small part of an accelerator's memory."""
    size, rows, member_bytes = state.fitness.size, state.population.rows, count_decoded_bytes(state)
    capacity = max(_CHUNK_BYTES_ON_ACCELERATOR, size * rows.shape[-1] * rows.dtype.itemsize // 8)
    is_cpu = state.spec.sharding.platform == "cpu"
    capacity = _CHUNK_BYTES_ON_CPU if is_cpu else capacity
    if program is not None:
        factor, lowest, highest = (
            _ACTIVATION_LIMITS_ON_CPU if is_cpu else _ACTIVATION_LIMITS_ON_ACCELERATOR
        )
        model_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in state.spec.layout.searched)
        capacity = min(max(factor * model_bytes, lowest), highest)
        member_bytes += program.member_bytes
    return max(1, capacity // member_bytes) if member_bytes else len(rows)


@jax.jit
def _concatenate_scores(groups: list[Scores]) -> Scores:
    statistics = functools.reduce(merge_statistics, [x.statistics for x in groups])
    groups = [x._replace(statistics=None) for x in groups]
    return jax.tree.map(lambda *x: jnp.concatenate(x), *groups)._replace(statistics=statistics)
