"""Reset an operator's state without resetting the optax schedules inside it."""

import jax

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree


def keep_schedules(old: PyTree, initial: PyTree, is_schedule: bool = False) -> PyTree:
    """`initial`, with the step counts and hyperparameters of optax transformations from `old`.

    A count that is stored beside moments, such as Adam's, corrects their bias and resets with them.
    """
    if jax.tree_util.all_leaves([old]):
        return old if is_schedule else initial
    children, structure = jax.tree.flatten(old, is_leaf=lambda node: node is not old)
    has_moments = any(pytrees.is_array(child) and child.ndim for child in children)
    is_schedule = (is_schedule or type(old).__module__.startswith("optax.")) and not has_moments
    pairs = zip(children, structure.flatten_up_to(initial), strict=True)
    return structure.unflatten(keep_schedules(*pair, is_schedule) for pair in pairs)
