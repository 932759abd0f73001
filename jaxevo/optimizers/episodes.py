"""Recognize an objective that runs episodes, for which `adaptive` has a search of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import ParameterLayout, infer_layout
from jaxevo.evaluation.low_rank.control_flow import count_scan_operands
from jaxevo.evaluation.objective import ObjectiveSpec, call_objective, find_key_position
from jaxevo.kernels import random
from jaxevo.optimizers.optimizer import Optimizer


def detect_episodes(
    optimizer: Optimizer, params: PyTree, spec: ObjectiveSpec, is_traceable: bool = True
) -> Optimizer:
    """`optimizer` with `is_episodic` resolved, for an objective without batches.

    An episode is a loop around the model, which a key makes random. A loss that only draws its
    minibatch or dropout from the key has no such loop, and guided search is better for it.
    """
    if optimizer.is_episodic is not None:
        return optimizer
    with_episodes, without_episodes = (optimizer.replace(is_episodic=x) for x in (True, False))
    if optimizer.rescore is False or find_key_position(spec.objective, len(spec.args)) is None:
        return without_episodes
    layout = infer_layout(params, optimizer.mask)
    if with_episodes.specialize(layout).encoding == without_episodes.specialize(layout).encoding:
        return without_episodes
    if layout.statistics_indices or not is_traceable or _loops_over_model(layout, params, spec):
        return with_episodes
    return without_episodes


def _loops_over_model(layout: ParameterLayout, params: PyTree, spec: ObjectiveSpec) -> bool:
    def compute_output(searched: list[Any]) -> None:
        model = layout.combine_params(searched, layout.partition_params(params)[1])
        call_objective(spec.objective, model, spec.args, random.wrap_key(jnp.zeros(2, jnp.uint32)))

    leading = (1,) if spec.batched else ()
    shapes = [jax.ShapeDtypeStruct(leading + leaf.shape, leaf.dtype) for leaf in layout.searched]
    try:
        jaxpr = jax.make_jaxpr(compute_output)(shapes)
    except jax.errors.JAXTypeError:  # The run's own trace raises it again, with advice.
        return False
    dependent = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(isinstance(x, core.Var) and x in dependent for x in equation.invars):
            if _has_recurrence(equation):
                return True
            dependent.update(equation.outvars)
    return False


def _has_recurrence(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "while" or (name == "scan" and count_scan_operands(equation)[1]):
        return True
    inner = core.jaxprs_in_params(equation.params)
    return any(_has_recurrence(each) for jaxpr in inner for each in jaxpr.eqns)
