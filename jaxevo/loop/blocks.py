"""A loop that tests its condition once for each block of iterations, and still stops exactly.

A GPU waits for the host at each test of a `while_loop`, unless the trip count is a constant.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.common.jaxprs import Program, estimate_operation_count
from jaxevo.core.state import State
from jaxevo.kernels.packing import pack_tree, unpack_tree
from jaxevo.kernels.population import select_tree

MAX_BLOCK_LENGTH = 10  # the default of `every`, so that a run with a callback discards nothing

# Beyond these, a wait is short beside a generation, and discarded generations are expensive.
_MAX_STATE_SIZE, _MAX_OPERATION_COUNT = 2**21, 2**29


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BlockedLoop:
    block_length: int
    # A GPU writes one packed row in one kernel. On a CPU, a table that large slows the loop.
    packs_reports: bool = True

    def run[T, U](
        self,
        should_continue: Callable[[T], Array],
        body: Callable[[T, U], tuple[T, U]],
        carry: T,
        outputs: U,
    ) -> tuple[T, U]:
        """Repeat `carry, outputs = body(carry, outputs)` while `should_continue(carry)`.

        The last block runs to its end. `carry` is restored from a snapshot, but `outputs` is not.
        """
        if self.block_length == 1:
            initial = carry, outputs
            return lax.while_loop(lambda x: should_continue(x[0]), lambda x: body(*x), initial)

        def run_iteration(_: Array, loop_state: Any) -> Any:
            is_active, snapshot, *values = loop_state
            carry, outputs = body(*values)
            # Without the barrier, XLA could compute the snapshot apart and round it differently.
            carry = lax.optimization_barrier(carry)
            snapshot = select_tree(is_active, pack_tree(carry), snapshot)
            return jnp.logical_and(is_active, should_continue(carry)), snapshot, carry, outputs

        def run_block(loop_state: Any) -> Any:
            return lax.fori_loop(0, self.block_length, run_iteration, loop_state)

        initial = should_continue(carry), pack_tree(carry), carry, outputs
        _, snapshot, _, outputs = lax.while_loop(lambda x: x[0], run_block, initial)
        return unpack_tree(snapshot), outputs


def choose_loop(state: State, generation: Program, max_count: int) -> BlockedLoop:
    """The loop for chunks of at most `max_count` generations.

    It depends on no timing and on no stop criterion, so a resumed run gets the same program.
    """
    sharding, jaxpr = state.spec.sharding, generation.code.jaxpr
    if sharding.platform == "cpu":
        return BlockedLoop(1, packs_reports=False)
    is_blocked = (
        sharding.mesh is None
        and not (generation.calls_host or jaxpr.effects)
        and sum(leaf.size for leaf in jax.tree.leaves(state)) <= _MAX_STATE_SIZE
        and estimate_operation_count(jaxpr) <= _MAX_OPERATION_COUNT
    )
    return BlockedLoop(min(MAX_BLOCK_LENGTH, max_count) if is_blocked else 1)
