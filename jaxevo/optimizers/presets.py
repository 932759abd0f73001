"""Preset optimizers. Each only composes public operators through `genetic`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxevo.common import validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.sharding import MeshSharding
from jaxevo.distributions.hyperparameters import COVARIANCE, EPISODIC, GUIDED, MIRRORED
from jaxevo.encodings.adapters import LowRankEncoding
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.encodings.samples import SampleEncoding
from jaxevo.encodings.seeds import PolicyEncoding, SeedEncoding
from jaxevo.operators import (
    Operator,
    covariance_mutation,
    crossover_from,
    guided_mutation,
    mutation_from,
    reset_mutation,
    scouting_mutation,
    selection_from,
    switch_mutation,
    tri_criterion_selection,
    uniform_crossover,
)
from jaxevo.operators.covariance import compute_population_size
from jaxevo.operators.guided import check_guide
from jaxevo.operators.mutation import Reset
from jaxevo.operators.selection import Distance
from jaxevo.optimizers.optimizer import Alternative, Optimizer, SearchTraits, check_population_size
from jaxevo.optimizers.surrogate import create_surrogate_alternatives, require_surrogate
from jaxevo.strategies.genetic import CrossingShare, GeneticStrategy, PerOperator
from jaxevo.strategies.guided import GuidedStrategy
from jaxevo.strategies.mirrored import MirroredStrategy
from jaxevo.strategies.rank_rule import RankRule

_EPISODIC_STRATEGY = MirroredStrategy(rule=RankRule())


def published(
    population_size: int = 100,
    p_crossover: ArrayLike = 0.8,
    p_mutation: ArrayLike | None = None,
    reset: Reset = None,
    distance: Distance = "pairwise",
    **common: Any,
) -> Optimizer:
    """Algorithm 3 and Algorithm 6, as docs/algorithms.md specifies them.

    A random half of the members pair up, better with worse, and swap genes. The others have genes
    reset. Of the 2N parents and children, K1 survive by fitness, K2 by tournaments on fitness and
    diversity, and K3 by tournaments on improvement rate, with K1 and K2 drawn each generation.

    >>> import jax.numpy as jnp, jaxevo
    >>> optimizer = jaxevo.published(32, lower=-5, upper=5)
    >>> state, info = optimizer.step(optimizer.init(0, jnp.ones(3)), lambda x: x @ x)
    >>> int(info["k1"] + info["k2"] + info["k3"])
    32

    Args:
        population_size: N, at least 4.
        p_crossover: The probability that a pair swaps genes at all.
        p_mutation: The probability that a mutant's gene is reset. By default `min(0.2, 8 / genes)`.
        reset: The distribution of a reset gene: see `reset_mutation`.
        distance: The definition of Eq. 18: "pairwise", "nearest" or "best".
        common: The keyword arguments of `genetic`, such as `lower`, `upper` and `maximize`.

    Reference for Algorithm 6: Ang et al., Biomimetics 8(7):525, 2023.
    """
    return genetic(
        population_size,
        uniform_crossover(p_crossover),
        reset_mutation(p_mutation, reset),
        tri_criterion_selection(distance),
        **common,
    )


def adaptive(
    population_size: int | None = None,
    *,
    guide: optax.GradientTransformation | None = None,
    p_crossover: ArrayLike = 0.8,
    distance: Distance = "pairwise",
    surrogate: bool | None = None,
    **common: Any,
) -> Optimizer:
    """The generation of `published`, with a self-adapting mutation. The default of `minimize`.

    Up to 256 genes the mutation is `covariance_mutation`, a variant of CMA-ES, inside
    `scouting_mutation`. Beyond that, or with a `guide`, it is `guided_mutation`, which estimates a
    gradient. One pair crosses, unless `crossing_share` says otherwise, and Algorithm 6
    selects the survivors.

    From 2**22 genes in all members, the same guided search runs without a stored population, and
    from a million genes in one, `mirrored` runs instead. Below that, `episodic` runs on a policy:
    a network of at least 50 weights, whose objective loops over it with a key. None of these
    runs if a setting needs stored genes: any but `mask`, `maximize`, `rescore`, `budget`,
    `chunk_size` and `mesh`.

    Where evaluations are scarce, the search of docs/surrogate.md runs first, on a fitted model.

    Typed leaves, such as `binary` and `permutation`, get the searches of docs/discrete.md.

    >>> import jax.numpy as jnp, jaxevo
    >>> result = jaxevo.minimize(lambda x: x @ x, jnp.ones(3), key=0, target=1e-6)
    >>> result.success
    True

    Args:
        population_size: N, at least 4. By default it follows from the number of genes.
        guide: An optax optimizer that follows the descent direction: see `guided_mutation`.
        p_crossover: The probability that a pair swaps genes at all.
        distance: The definition of Eq. 18: "pairwise", "nearest" or "best".
        surrogate: Whether to start with that search. None leaves it to `minimize`, which does so
            for up to 40 genes: with `map` unless the budget is large, or with at most 200
            `evaluations` for each gene. With True, the default `population_size` is 4.
        common: The keyword arguments of `genetic`, such as `lower`, `upper` and `maximize`.
    """
    mutation, size = guided_mutation(guide), _get_guided_size
    if guide is None:
        covariance = scouting_mutation(covariance_mutation())
        mutation, size = switch_mutation(_uses_covariance, covariance, mutation), _choose_size
    optimizer = genetic(
        size if population_size is None else population_size,
        uniform_crossover(p_crossover),
        mutation,
        tri_criterion_selection(distance),
        **{"crossing_share": 0.0, **common},
    )
    if validation.check_choice("surrogate", surrogate, (True, False, None)):
        return require_surrogate(optimizer, guide)
    has_default_rate = isinstance(p_crossover, float) and p_crossover == 0.8
    if guide or "crossing_share" in common or distance != "pairwise" or not has_default_rate:
        return optimizer
    alternatives = (
        Alternative(_prefers_mirrored, MirroredStrategy(), SeedEncoding(), _get_guided_size),
        Alternative(_prefers_episodic, _EPISODIC_STRATEGY, PolicyEncoding(), _get_episodic_size),
        Alternative(_prefers_guided, GuidedStrategy(), SampleEncoding(), _get_guided_size),
        *(create_surrogate_alternatives(optimizer) if surrogate is None else ()),
    )
    return optimizer.replace(chooses_strategy=True, alternatives=alternatives)


def mirrored(
    population_size: int = MIRRORED.population_size,
    *,
    guide: optax.GradientTransformation | None = None,
    scale: PyTree = None,
    mask: PyTree = None,
    maximize: bool | None = None,
    rescore: bool | None = None,
    budget: ArrayLike | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
) -> Optimizer:
    """An evolution strategy for large models, which stores no member. It tunes its own steps.

    A member is the mean plus or minus a perturbation from a seed, of rank 1 for each matrix. The
    objective is evaluated so that all members share one product with each matrix of the mean.
    With slopes `dᵢ = (f(θ + εᵢ) − f(θ − εᵢ)) / 2`, the mean moves along `−Σ dᵢ εᵢ`.
    docs/large-models.md has all equations.

    >>> import jax.numpy as jnp, jaxevo
    >>> result = jaxevo.minimize(
    ...     lambda w: jnp.sum((jnp.ones(300) @ w) ** 2), jnp.ones((300, 200)), jaxevo.mirrored(),
    ...     key=0, generations=100,
    ... )
    >>> result.fitness < 200 * 300**2 / 10
    True

    Args:
        population_size: N, at least 4: the mean once or twice, and (N − 1) // 2 pairs.
        guide: An optax optimizer that moves the mean, in the weights' own units. It gets a list of
            the searched arrays' gradients, each with a root mean square of about 1. The default is
            gradient descent with a learning rate that tunes itself.
        scale: The unit of each leaf's perturbation, as one number or a pytree of numbers. By
            default it is the leaf's root mean square.
        mask: As for `genetic`, like the remaining arguments.

    References: Salimans et al., 2017 (arXiv:1703.03864); Sarkar et al., 2025 (arXiv:2511.16652).
    """
    common = {"maximize": maximize, "rescore": rescore, "budget": budget, "chunk_size": chunk_size}
    checked = genetic(population_size, scale=scale, mask=mask, mesh=mesh, **common)
    return checked.replace(strategy=MirroredStrategy(check_guide(guide)), encoding=SeedEncoding())


def episodic(population_size: int = EPISODIC.population_size, **common: Any) -> Optimizer:
    """An evolution strategy for policies, whose fitness is the return of random episodes.

    It has the mirrored pairs of `mirrored`, each on its own key. The mean takes long steps towards
    the best-ranked members, and sigma follows the fraction of members that beat the mean.
    docs/policies.md has all equations.

    >>> import jaxevo
    >>> task, optimizer = jaxevo.problems.swing_up(), jaxevo.episodic()
    >>> result = jaxevo.maximize(task.objective, task.params, optimizer, key=0, generations=50)
    >>> bool(task.test(result.best) > task.test(task.params))
    True

    Args:
        population_size: N, at least 4: the mean once or twice, and (N − 1) // 2 pairs.
        common: The keyword arguments of `mirrored`, except `guide`.

    References: Mania, Guy and Recht, 2018 (arXiv:1803.07055); Rechenberg, 1973.
    """
    if "guide" in common:
        raise TypeError("episodic takes no guide. For an optax optimizer, use mirrored(guide=).")
    checked = mirrored(population_size, **common)
    return checked.replace(strategy=_EPISODIC_STRATEGY, encoding=PolicyEncoding())


def genetic(
    population_size: int | Callable[[int, bool], int],
    crossover: Operator | Callable[..., Any] | None = None,
    mutation: Operator | Callable[..., Any] | None = None,
    selection: Operator | Callable[..., Any] | None = None,
    *,
    crossing_share: CrossingShare = 0.5,
    lower: PyTree = None,
    upper: PyTree = None,
    scale: PyTree = None,
    mask: PyTree = None,
    maximize: bool | None = None,
    rescore: bool | None = None,
    budget: ArrayLike | None = None,
    chunk_size: int | None = None,
    dtype: DTypeLike | None = None,
    encoding: LowRankEncoding | None = None,
    mesh: Mesh | None = None,
) -> Optimizer:
    """A genetic optimizer from three operators. Those that are left out are the published ones.

    Args:
        population_size: N, at least 4, or `function(genes, rescore)` that chooses it.
        crossover: An `Operator`, or `function(key, better, worse)` that returns two children.
        mutation: An `Operator`, or `function(key, genes)` that returns one child.
        selection: An `Operator`, or `function(key, outcome)` that returns N indices.
        crossing_share: The share of members that cross, while the others mutate, or
            `function(genes, rescore)` that chooses it.
        lower: A number, an array or a pytree that broadcasts to the model. None is no bound.
        upper: Likewise. No candidate ever leaves the bounds. An element with equal bounds is
            stored once, and is not a gene.
        scale: Likewise: the deviation of the initial samples and the unit of steps. By default it
            is each leaf's root mean square, each element's magnitude where those differ widely, or
            a fifth of the range where there are two finite bounds near the start.
        mask: Which leaves to search: a pytree of booleans, or a test on names like "dense/bias".
        maximize: Whether higher is better. None leaves it to `minimize` or `maximize`, and
            otherwise minimizes.
        rescore: Whether to score the parents again beside their children, which is right for noise
            and for minibatches. None means yes, unless `minimize` sees that the objective is fixed.
        budget: The evaluations planned, from which operators may derive schedules.
        chunk_size: Decode and score at most this many members at a time, to save memory. By
            default, as many as fill 8 MB on a CPU, and at least 2 GB on an accelerator.
        dtype: `jnp.bfloat16` stores the population in half the memory. Arithmetic stays float32.
        encoding: `low_rank(rank)` stores small adapters on one base model, instead of full models.
        mesh: Devices to spread the population over, with axes named "members" or "genes".
    """
    if not callable(population_size):
        population_size = check_population_size(population_size)
    if not callable(crossing_share):
        validation.check_number("crossing_share", crossing_share, 0, 0.5)
        crossing_share = float(crossing_share)
    if not isinstance(encoding, LowRankEncoding | None):
        raise TypeError(f"encoding must come from jaxevo.low_rank, but it is {encoding!r}.")
    if dtype is not None:
        validation.check_choice("dtype", jnp.dtype(dtype).name, ("bfloat16", "float32", "float64"))
    MeshSharding(mesh)
    operators = PerOperator(
        _resolve_operator("crossover", crossover, uniform_crossover, crossover_from),
        _resolve_operator("mutation", mutation, reset_mutation, mutation_from),
        _resolve_operator("selection", selection, tri_criterion_selection, selection_from),
    )
    return Optimizer(
        population_size,
        GeneticStrategy(operators, crossing_share),
        lower,
        upper,
        scale,
        mask,
        validation.check_choice("maximize", maximize, (True, False, None)),
        validation.check_choice("rescore", rescore, (True, False, None)),
        None if budget is None else validation.check_number("budget", budget, 1),
        None if chunk_size is None else validation.check_count("chunk_size", chunk_size),
        dtype,
        encoding or DenseEncoding(),
        mesh,
    )


def _resolve_operator(
    name: str, given: Any, default: Callable[[], Operator], lift: Callable[[Any], Operator]
) -> Operator:
    if given is None:
        return default()
    if isinstance(given, Operator):
        return given
    if callable(given):
        return lift(given)
    raise TypeError(f"{name} must be an Operator or a function, but it is {given!r}.")


def _uses_covariance(gene_count: int, rescore: bool) -> bool:
    return gene_count <= COVARIANCE.max_default_genes


def _prefers_mirrored(traits: SearchTraits) -> bool:
    return traits.layout.size >= MIRRORED.min_default_genes


def _prefers_episodic(traits: SearchTraits) -> bool:
    """It has one scale for each leaf. That suits a matrix, but not a vector of unlike settings."""
    gene_count = traits.layout.size
    matrix_gene_count = sum(leaf.size for leaf in traits.layout.searched if len(leaf.shape) > 1)
    is_network = gene_count >= EPISODIC.min_default_genes and 2 * matrix_gene_count >= gene_count
    return traits.is_episodic and is_network


def _prefers_guided(traits: SearchTraits) -> bool:
    is_large = traits.population_size * traits.layout.size >= GUIDED.min_unstored_entries
    return is_large and traits.layout.size > COVARIANCE.max_default_genes


def _get_episodic_size(gene_count: int, rescore: bool) -> int:
    return EPISODIC.population_size


def _get_guided_size(gene_count: int, rescore: bool) -> int:
    return GUIDED.population_size


def _choose_size(gene_count: int, rescore: bool) -> int:
    is_small = _uses_covariance(gene_count, rescore)
    return compute_population_size(gene_count) if is_small else GUIDED.population_size
