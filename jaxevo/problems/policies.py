"""A policy: a network, with the scaling of its observations and the range of its actions."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxevo.common.running_statistics import RunningStatistics
from jaxevo.common.validation import check_choice
from jaxevo.problems import networks
from jaxevo.problems.actions import ActionSpace

type Model = Literal["mlp", "gru"]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Policy:
    """A function from an environment's own observations to its actions.

    Attributes:
        network: The name of a built-in one, or the user's function.
        actions: The environment's action space.
        input_shape: That of the network's input.
        preprocess: Converts an observation to one array, before the scaling.
        scaling: The fixed midpoint and width of each entry of the input.
        is_normalized: Whether `params` is `{"policy": weights, "statistics": RunningStatistics}`.
        is_stochastic: Whether it needs a key.
        initial_carry: The state of a recurrent policy at the start of an episode, or else None.
    """

    network: Model | Callable[..., Any] = "mlp"
    actions: ActionSpace
    input_shape: tuple[int, ...]
    preprocess: Callable[[Any], Array] = jnp.asarray
    scaling: tuple[np.ndarray, np.ndarray] | None = None
    is_normalized: bool = False
    is_stochastic: bool = False
    initial_carry: Any = None

    def __call__(
        self, params: Any, observation: Any, carry: Any = None, *, key: Array | None = None
    ) -> Any:
        """The action, or `(action, carry)` if the policy is recurrent."""
        if self.initial_carry is not None and carry is None:
            raise TypeError("the policy is recurrent, so pass carry; start from its initial_carry")
        if self.initial_carry is None and carry is not None:
            raise TypeError("the policy is not recurrent, so it takes no carry")
        action, carry = self.act(params, observation, carry, key)
        return action if self.initial_carry is None else (action, carry)

    def act(
        self, params: Any, observation: Any, carry: Any, key: Array | None
    ) -> tuple[Array, Any]:
        """The action and the next carry, for any kind of policy."""
        if self.is_stochastic and key is None:
            raise TypeError("the policy is stochastic, so pass key=, a new one for each step")
        weights = params["policy"] if self.is_normalized else params
        inputs, dtype = self.preprocess(observation), get_float_dtype(weights)
        if inputs.shape != self.input_shape:
            raise ValueError(
                f"observation must have shape {self.input_shape}, but it has {inputs.shape}; "
                "for a batch, use jax.vmap"
            )
        if self.is_normalized:
            inputs = params["statistics"].normalize(inputs)
        inputs = inputs.astype(dtype)
        if self.scaling is not None:
            midpoint, width = (jnp.asarray(array, dtype) for array in self.scaling)
            inputs = (inputs - midpoint) / width
        output, carry = self._apply_network(weights, inputs, carry, key)
        if output is None:
            raise ValueError("policy returned None; return an action")
        return self.actions.convert_output(jnp.asarray(output)), carry

    def _apply_network(self, weights: Any, inputs: Array, carry: Any, key: Any) -> tuple[Any, Any]:
        if callable(self.network):
            keywords = {"key": key} if self.is_stochastic else {}
            if carry is None:
                return self.network(weights, inputs, **keywords), None
            return _check_carry(self.network(weights, inputs, carry, **keywords), carry)
        if self.network == "gru":
            outputs, carry = networks.gru(weights, inputs.ravel(), carry)
        else:
            outputs = networks.mlp(weights, inputs.ravel(), jnp.tanh)
        if self.is_stochastic:
            outputs = self.actions.sample_outputs(outputs, key)
        return self.actions.squash_outputs(outputs), carry


def init_policy(
    template: Policy,
    output_scale: float,
    *,
    policy: Callable[..., Any] | None = None,
    params: Any = None,
    carry: Any = None,
    model: Model = "mlp",
    hidden: Sequence[int] = (16,),
    stochastic: bool = False,
    seed: int = 0,
) -> tuple[Policy, Any]:
    """Give `template` the user's network or a built-in one, and return it with its `params`.

    `output_scale` multiplies the initial weights of a built-in network's last layer.
    """
    if (policy is None) != (params is None):
        raise ValueError("give both policy and its starting params, or neither for an MLP")
    if policy is not None:
        if model != "mlp" or stochastic:
            name = "stochastic" if stochastic else "model"
            raise ValueError(f"{name} is a setting of the built-in policy, so omit it or policy")
        stochastic = has_key_parameter(policy)
    elif carry is not None:
        raise ValueError('carry is for your own policy; the built-in recurrent one is model="gru"')
    else:
        input_count = int(np.prod(template.input_shape))
        sizes = (input_count, *hidden, template.actions.count_outputs(stochastic))
        if check_choice("model", model, ("mlp", "gru")) == "gru":
            params = networks.init_gru(jax.random.key(seed), sizes)
            carry = [jnp.zeros(size, jnp.float32) for size in hidden]
        else:
            params = networks.init_mlp(jax.random.key(seed), sizes)
        (params["head"] if isinstance(params, dict) else params)[-1]["weight"] *= output_scale
    if template.is_normalized:
        params = {"policy": params, "statistics": RunningStatistics.create(template.input_shape)}
    network, carry = model if policy is None else policy, jax.tree.map(jnp.asarray, carry)
    changes = {"network": network, "is_stochastic": stochastic, "initial_carry": carry}
    return dataclasses.replace(template, **changes), params


def has_key_parameter(function: Callable[..., Any]) -> bool:
    """Whether it has a parameter `key` without a default, as for an objective."""
    parameter = inspect.signature(function).parameters.get("key")
    return parameter is not None and parameter.default is parameter.empty


def get_float_dtype(params: Any) -> DTypeLike:
    """The dtype of the first floating-point leaf."""
    leaves = (x for x in jax.tree.leaves(params) if isinstance(x, float) or hasattr(x, "dtype"))
    dtypes = map(jnp.result_type, leaves)
    return next((dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)), jnp.float32)


def _check_carry(result: Any, old: Any) -> tuple[Any, Any]:
    """A recurrent policy's `(output, carry)`, with the carry in the dtypes of `old`."""
    if not (isinstance(result, tuple) and len(result) == 2):
        raise ValueError("a policy with a carry must return the pair (action, carry)")
    output, new = result
    expected, actual = (jax.tree.map(jnp.shape, carry) for carry in (old, new))
    if actual != expected:
        raise ValueError(f"policy must return a carry of shapes {expected}, but it has {actual}")
    return output, jax.tree.map(lambda x, like: jnp.asarray(x, jnp.result_type(like)), new, old)
