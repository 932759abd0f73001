"""The contract by which a run evaluates its objective, whether compiled or in Python."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Members, Scores
from jaxevo.core.state import State
from jaxevo.kernels import random
from jaxevo.loop.batches import Batch, BatchQueue
from jaxevo.loop.history import Columns
from jaxevo.loop.stopping import EarlyStoppingState


class ScoreSource(NamedTuple):
    """The key, generation and batch with which a score was computed."""

    key: list[int]
    generation: int
    batch: Batch

    def get_inputs(self) -> tuple[Array, Batch]:
        return random.wrap_key(jnp.array(self.key, jnp.uint32)), self.batch


class Runner(Protocol):
    """The defaults suit a runner that evaluates only whole generations, and none ahead of time."""

    calls_host: bool  # through `map`, or through a callback in a compiled objective
    is_compiled: bool  # if not, the runner repeats calls to detect noise and to retry the start
    has_aux: bool
    data: Any  # the arrays that the objective reads

    def run_generations(
        self, state: State, stopping: EarlyStoppingState, batches: BatchQueue, count: int, /
    ) -> tuple[State, EarlyStoppingState, Columns]:
        """Run from 1 to `count` generations. `state` may be donated."""
        ...

    def compute_scores(self, state: State, members: Members, key: Array, batch: Batch) -> Scores:
        """The objective's scores for some members."""
        ...

    def get_model(self, state: State, members: Members) -> PyTree:
        """The model of the first row."""
        ...

    def get_start_fitness(self, state: State) -> float | None:
        """The start's score after the first generation, or None if it is still to be retried."""
        # Without rescoring, the first generation leaves the start in row 0.
        return float(np.asarray(state.fitness)[0])

    def get_best_source(self) -> ScoreSource | None:
        """The inputs that repeat the best member's stored score, if the runner records them."""
        return None

    def set_best_source(self, source: ScoreSource) -> None:
        """Record the inputs of the best member's score, after it was restored or replaced."""

    def set_limits(self, generation_limit: int, evaluation_limit: float) -> None:
        """What the stop criteria still allow, which bounds checks and evaluations ahead of time."""

    def set_noise_detection(self, is_enabled: bool) -> None:
        """Whether `run_generations` repeats evaluations, to test for noise."""

    def has_seen_noise(self) -> bool:
        return False

    def set_deadline(self, start_time: float, seconds: float) -> None:
        """Raise `DeadlineExceeded` in a call that lasts well past `start_time + seconds`."""

    def extend_deadline(self) -> None:
        """Abandon running calls, and allow for final draws, which take about a generation."""

    def include_finished_calls(self, state: State, batch: Batch) -> State:
        """`state` after the generations that were abandoned, with unfinished calls as failures."""
        return state

    def release_buffers(self) -> None:
        """Free what is kept between generations, so that a copy of the state fits in memory."""
