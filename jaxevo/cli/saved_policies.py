"""Save a policy with all that it needs, and load it as a function of raw observations."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.cli import directories
from jaxevo.cli.config import read_config
from jaxevo.cli.control_problems import build_control
from jaxevo.cli.control_schema import ControlTable
from jaxevo.cli.schema import RunConfig
from jaxevo.problems import Control, physics
from jaxevo.problems.actions import ActionSpace, Box, Discrete
from jaxevo.problems.policies import Policy, has_key_parameter
from jaxevo.problems.swing_up import compute_features
from jaxevo.storage.weights import load_weights, save_weights

POLICY_FILE = "policy.safetensors"  # in the directory of a run

_VERSION = 1
_CUSTOM_NETWORK = "custom"
_PREPROCESSORS = {"array": jnp.asarray, "state": physics.select_state, "swing-up": compute_features}


class SavedPolicy:
    """A trained policy, compiled on its first call. It works under `jit` and `vmap`.

    Attributes:
        params: Its weights, as the task that trained it takes them.
        initial_carry: The state at the start of an episode, or None if it is not recurrent.
        is_stochastic: Whether it needs a key.
    """

    def __init__(self, policy: Policy, params: Any) -> None:
        self.params = params
        self.initial_carry = policy.initial_carry
        self.is_stochastic = policy.is_stochastic
        self._apply = jax.jit(partial(policy, params))

    def __call__(self, observation: Any, carry: Any = None, *, key: jax.Array | None = None) -> Any:
        """The action for one raw observation, or `(action, carry)` if the policy is recurrent."""
        return self._apply(observation, carry, key=key)


def save_policy(path: str | os.PathLike[str], task: Control, params: Any) -> None:
    """Write `params` with the task's observation scaling and action space, for `load_policy`.

    Args:
        path: A safetensors file to write, or an existing directory for `policy.safetensors`.
        task: The control problem on which `params` was trained.
        params: Weights with the structure of `task.params`, such as `result.best`.
    """
    if not isinstance(task, Control):
        raise TypeError(f"task must be a control problem, but it is {type(task).__name__}.")
    expected, actual = (list(map(np.shape, jax.tree.leaves(x))) for x in (task.params, params))
    if actual != expected:
        raise ValueError(f"params must have the shapes of task.params, {expected}, not {actual}.")
    policy = task.policy
    content = {
        "policy_version": _VERSION,
        "network": _CUSTOM_NETWORK if callable(policy.network) else policy.network,
        "actions": policy.actions._asdict(),
        "input_shape": policy.input_shape,
        "preprocess": next(k for k, x in _PREPROCESSORS.items() if x is policy.preprocess),
        "scaling": policy.scaling,
        "is_stochastic": policy.is_stochastic,
        "initial_carry": policy.initial_carry,
        "weights": params["policy"] if policy.is_normalized else params,
        "statistics": params["statistics"] if policy.is_normalized else None,
    }
    path = Path(path).expanduser()
    save_weights(path / POLICY_FILE if path.is_dir() else path, content)


def load_policy(
    path: str | os.PathLike[str],
    *,
    policy: Callable[..., Any] | None = None,
    params: Any = None,
    carry: Any = None,
) -> SavedPolicy:
    """Load a function from raw observations to actions. No code is run from `path`.

    Args:
        path: A run's directory, or a file that `save_policy` wrote.
        policy: For a policy of your own, its function.
        params: For a policy of your own whose weights are not plain dicts, lists and tuples, such
            as a module: a model with the same structure.
        carry: Likewise, its initial carry, if that is not made of plain containers.
    """
    path = Path(path).expanduser()
    file = path / POLICY_FILE if path.is_dir() else path
    if file.is_file():
        return _read_policy(file, policy, params, carry)
    if (path / directories.CONFIG).is_file():
        return _rebuild_policy(path, policy, params, carry)
    raise FileNotFoundError(f"There is no policy file {file}.")


def _read_policy(file: Path, function: Any, like: Any, carry: Any) -> SavedPolicy:
    content = load_weights(file)
    if not isinstance(content, dict) or "policy_version" not in content:
        raise ValueError(
            f"{file} holds weights without their observation scaling and actions. Load the run's "
            "directory, or a file that jaxevo.save_policy wrote."
        )
    if content["policy_version"] != _VERSION:
        raise ValueError(f"{file} has version {content['policy_version']}; upgrade jaxevo.")
    _check_arguments(file, content["network"] == _CUSTOM_NETWORK, function, like, carry)
    if function is not None and has_key_parameter(function) != content["is_stochastic"]:
        requirement = "a" if content["is_stochastic"] else "no"
        raise TypeError(f"policy must have {requirement} parameter key, as it had for {file}.")
    if carry is not None and content["initial_carry"] is None:
        raise TypeError(f"{file} holds a policy that is not recurrent, so omit carry.")
    params, statistics = content["weights"], content["statistics"]
    if like is not None:
        params = load_weights(file, like=content | {"weights": like})["weights"]
    if statistics is not None:
        params = {"policy": params, "statistics": jax.tree.map(jnp.asarray, statistics)}
    policy = Policy(
        network=content["network"] if function is None else function,
        actions=_read_actions(content["actions"]),
        input_shape=content["input_shape"],
        preprocess=_PREPROCESSORS[content["preprocess"]],
        scaling=content["scaling"],
        is_normalized=statistics is not None,
        is_stochastic=content["is_stochastic"],
        initial_carry=content["initial_carry"] if carry is None else carry,
    )
    return SavedPolicy(policy, params)


def _read_actions(fields: dict[str, Any]) -> ActionSpace:
    dtype = fields["dtype"] and jax.dtypes.canonicalize_dtype(fields["dtype"]).name
    if "size" in fields:
        return Discrete(fields["size"], dtype)
    return Box.create(fields["low"], fields["high"], fields["low"].shape, dtype)


def _rebuild_policy(directory: Path, function: Any, like: Any, carry: Any) -> SavedPolicy:
    """For a run without a policy file, compute the scaling again from its environment."""
    table = read_config(RunConfig, directory / directories.CONFIG).problem
    if not isinstance(table, ControlTable):
        raise ValueError(
            f"{directory} is a run of kind {table.kind!r}, which has no policy. "
            "jaxevo.load_weights reads its weights."
        )
    _check_arguments(directory, table.policy is not None, function, like, carry)
    if function is not None and like is None:
        like = load_weights(directory)
        like = like["policy"] if table.normalize else like
    task = build_control(table, policy=function, params=like, carry=carry)
    return SavedPolicy(task.policy, load_weights(directory, like=task.params))


def _check_arguments(path: Path, is_custom: bool, function: Any, *structures: Any) -> None:
    if is_custom and function is None:
        raise TypeError(
            f"{path} holds the weights of a policy of your own, and loading runs no code. "
            "Import its function, and pass it as policy=."
        )
    if not is_custom and any(x is not None for x in (function, *structures)):
        raise TypeError(f"{path} holds a built-in policy, so omit policy, params and carry.")
