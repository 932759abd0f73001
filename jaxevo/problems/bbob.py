"""The BBOB benchmark functions as objectives, with COCO's own instances."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxevo.common.validation import check_integer
from jaxevo.problems.bbob_functions import FUNCTIONS
from jaxevo.problems.bbob_instances import Instance, draw_instance

MAX_DIMENSION = 1000
# Past this, COCO's seeds leave the range of its generator.
MAX_INSTANCE = 200_000


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class BBOB:
    """An objective to minimise. As a pytree, its only static part is the function's number.

    So the instances of one function can be stacked with `jax.tree.map`, and vmapped.
    """

    function: int = field(metadata={"static": True})
    arrays: Instance
    instance: Any = None  # COCO's number, as an array so that instances can be stacked

    lower: ClassVar[float] = -5.0
    upper: ClassVar[float] = 5.0

    @property
    def optimum(self) -> Any:
        """The minimum value."""
        return self.arrays.optimum

    @property
    def solution(self) -> Any:
        """The point where the minimum is attained."""
        return self.arrays.solution

    @property
    def bbob_function(self) -> int:
        """`function`, under the name that `jaxevo.bench` reads."""
        return self.function

    @property
    def dimension(self) -> int:
        """The length of a point."""
        return self.solution.shape[-1]

    def __call__(self, x: ArrayLike) -> jax.Array:
        """The value at one point, in that point's dtype."""
        gap = self.gap(x)
        return gap + jnp.asarray(self.optimum, gap.dtype)

    def gap(self, x: ArrayLike) -> jax.Array:
        """The value minus the optimum, which is never added, so small gaps survive in float32."""
        return bbob_gap(x, self.function, self.arrays)


def bbob(function: int, dimension: int, instance: int = 1) -> BBOB:
    """One of the 24 noiseless BBOB functions.

    Args:
        function: From 1 to 24.
        dimension: From 2 to 1,000.
        instance: COCO's number for the shift and the rotations, from 1 to 200,000.
    """
    function = check_integer("function", function, 1, len(FUNCTIONS))
    dimension = check_integer("dimension", dimension, 2, MAX_DIMENSION)
    instance = check_integer("instance", instance, 1, MAX_INSTANCE)
    return BBOB(function, draw_instance(function, dimension, instance), np.int32(instance))


def bbob_gap(x: ArrayLike, function: int | jax.Array, arrays: Instance) -> jax.Array:
    """`problem.gap(x)`, from `problem.function` and `problem.arrays`.

    `function` may be traced, and one compiled program then serves all 24. Keep it out of `vmap`,
    or every function is computed for every point. A traced number outside 1 to 24 gives NaN.
    """
    x = jnp.asarray(x)
    if x.shape != arrays.solution.shape[-1:] or arrays.solution.ndim != 1:
        raise ValueError(
            f"x has shape {x.shape} and the problem's solution {arrays.solution.shape}; "
            "give one point and one instance, and use jax.vmap for more"
        )
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.result_type(float)
    # Half precision cannot hold the functions' constants.
    compute_dtype = jnp.float64 if dtype == jnp.float64 else jnp.float32
    x, arrays = jax.tree.map(lambda array: jnp.asarray(array, compute_dtype), (x, arrays))
    shift = x - arrays.solution
    if compute_dtype == jnp.float32:
        # COCO's solution lies between float32 values. XLA would fold two constants into one sum.
        shift = jax.lax.optimization_barrier(shift) - arrays.solution_residual
    if isinstance(function, jax.Array):
        gap = jax.lax.switch(function - 1, FUNCTIONS, shift, arrays)
        gap = jnp.where((function >= 1) & (function <= len(FUNCTIONS)), gap, jnp.nan)
    else:
        gap = FUNCTIONS[check_integer("function", function, 1, len(FUNCTIONS)) - 1](shift, arrays)
    return gap.astype(dtype)


@dataclass(frozen=True, eq=False)
class SuiteInstance:
    """One instance as `jaxevo.bench` takes it, scored by its gap to the optimum."""

    args: tuple[np.int32, Instance]
    dimension: int
    evaluations: int
    instance: int
    bbob_function: int
    objective: Callable[..., jax.Array] = bbob_gap
    lower: float = BBOB.lower
    upper: float = BBOB.upper
    optimum: float = 0.0
    maximize: bool = False


def bbob_suite(
    dimension: int = 10,
    instances: Iterable[int] = (1, 2, 3),
    functions: Iterable[int] = range(1, len(FUNCTIONS) + 1),
) -> dict[str, list[SuiteInstance]]:
    """Problems "f1" to "f24" for `jaxevo.bench`, with a default budget of 2,000 × `dimension`."""
    instances = tuple(instances)

    def build_instances(function: int) -> list[SuiteInstance]:
        problems = [bbob(function, dimension, instance) for instance in instances]
        # What instances share stays out of `vmap`, so one program serves all the functions.
        number, budget = np.int32(function), 2000 * dimension
        return [
            SuiteInstance((number, x.arrays), dimension, budget, int(x.instance), x.function)
            for x in problems
        ]

    return {f"f{function}": build_instances(function) for function in functions}
