"""The constants of the adaptive mutations. docs/adaptive.md has their equations and references."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class GuidedConfig:
    """Tuned on the Fashion-MNIST networks, or where marked [t], on synthetic test functions."""

    population_size: int = 32  # members, at any number of genes
    min_unstored_entries: int = 2**22  # members times genes, from which `adaptive` stores none
    momentum: float = 0.8  # the velocity's decay per generation
    momentum_gain: float = 0.2  # the step per unit of velocity: 1 - momentum
    stagnation_limit: int = 100  # generations without an improvement that reset sigma
    initial_sigma: float = 0.3  # scales
    success_rate: float = 0.4  # fraction of samples: the target of Rechenberg's success rule
    noisy_success_rate: float = 1 / 3  # the target under noise
    narrow_success_rate: float = 0.1  # the target under noise, for offsets below narrow_length
    narrow_length: float = 5.0  # scales, at the start of the budget
    sigma_damping: float = 2.0  # success rate per unit of log(sigma)
    fast_sigma_change: float = 4.0  # factor, if all samples tie or are far worse than the mean [t]
    noisy_step_limit: float = 0.1  # genes' units: a noisy deviation is below max(scale, this) [t]
    initial_learning_rate: float = 0.15  # dimensionless, like the next two
    min_learning_rate: float = 0.01
    max_learning_rate: float = 2.0  # optimal on a sphere
    learning_rate_growth: float = 1.05  # factor per generation
    learning_rate_decay: float = 0.64  # factor per divergence
    noisy_min_rate_ratio: float = 0.2  # the lowest learning rate under noise, over the highest
    noisy_sample_count: int = 30  # samples that halve the highest learning rate under noise
    target_agreement: float = 0.5  # standard deviations, at which a noisy learning rate is constant
    agreement_damping: float = 20.0  # agreement per unit of log(learning rate)
    small_sample_count: int = 15  # samples; with fewer, the best parent leads by chance alone
    flat_sample_count: int = 8  # samples that are required to call the objective flat [t]
    flat_tolerance: float = 8.0  # machine epsilons: a smaller relative spread is rounding error [t]
    plateau_tie_fraction: float = 0.15  # fraction of samples that tie with a mean on a plateau [t]
    plateau_margin: float = 2.0  # spreads by which that mean may trail the best parent [t]
    plateau_learning_rate: float = 0.25  # the highest learning rate on plateaus [t]
    plateau_sigma_rate: float = 0.03  # log(sigma) per unit of agreement [t]
    plateau_bias: float = 0.4  # added to the agreement, per unit of its signal, samples / √D [t]
    max_signal: float = 2.0  # standard deviations [t]
    max_agreement: float = 3.0  # standard deviations [t]
    block_size: int = 128  # genes
    block_rate: float = 0.05  # log(block scale) per standard deviation of excess energy
    block_recovery: float = 0.1  # standard deviations of excess at which a block scale is constant
    min_block_scale: float = 0.1  # fraction of sigma
    trend_weight: float = 0.75  # fraction of the direction that the velocity explains [t]
    first_probed_class: int = 2  # factors of 4 below the largest scale [t]
    scale_probe_length: float = 2.0  # lengths of a sample's offset [t]
    scale_probe_mutants: int = 6  # mutants that are required for scale probes [t]
    class_exponent: float = 0.25  # 0.5 would equalize a quadratic's curvature in one update [t]
    class_change_range: tuple[float, float] = (0.5, 10.0)  # factor per update [t]
    mutants_per_bound_probe: int = 5  # mutants [t]
    max_bound_probes: int = 8  # mutants [t]
    bound_damping: float = 0.01  # sigmas: the damping of a gene on its bound [t]
    near_bound_damping: float = 0.5  # factor: a gene with a lower damping is probed [t]
    max_probe_step: float = 0.3  # mean distances from the bounds [t]
    min_probe_step_range: tuple[float, float] = (1e-12, 0.03)  # likewise, of the shortest step [t]


@dataclass(frozen=True)
class CovarianceConfig:
    """Tuned on BBOB, or where marked [t], on synthetic test functions and curve fits."""

    max_default_genes: int = 256  # genes; a larger covariance takes too long to learn
    negative_weight: float = 0.5  # of the worse half in the mean's step; the better half has 1
    initial_sigmas: tuple[float, ...] = (0.5, 0.5, 0.005, 0.5, 0.25)  # units, for each phase
    unbounded_sigma: float = 0.15  # units: of the initial phase, for a gene without a box [t]
    converged_sigma: float = 0.003  # units: with shorter steps, tied scores end a phase
    local_sigma: float = 0.1  # units: a search is local if half of the genes have shorter steps [t]
    local_momentum: float = 0.25  # evolution paths added to the mean's step in a local search [t]
    local_path_target: float = 1.3  # the path's mean square that keeps the step size there [t]
    local_step_size_rate: float = 0.5  # fraction of the usual rate [t]
    large_sample_size: float = 6.0  # effective samples, up to which the next two never apply
    aligned_cosine: float = 0.8  # between a step and the path, for the step size to grow freely
    unaligned_growth: float = 0.05  # the highest log(factor) of the step size otherwise
    max_leading_parents: float = 0.25  # fraction ahead of all noisy mutants, if steps grow [t]
    clip_penalty: float = 1.0  # fraction of all ranks, for a clip of one deviation in every gene
    local_clip_penalty: float = 0.1  # likewise; the full one stalls a local search on a bound [t]
    max_mean_violation: float = 2.0  # deviations outside a bound [t]
    clipped_decay: float = 0.25  # factor of a clipped gene's steps per generation of a stall [t]
    clipped_delay: int = 10  # generations without a record that count as such a stall [t]
    min_clipped_sigma: float = 1e-15  # units: where that decay ends [t]
    min_projection_shift: float = 0.01  # deviations by which a repair that clips moves a gene [t]
    flat_growth: float = 1.5  # factor of the steps if the better half of the mutants tie
    failure_decay: float = 0.5  # factor of the steps if all mutants fail
    backtrack_delay: int = 2  # generations before steps that never beat the start shrink [t]
    backtrack_factor: float = 0.2  # factor of those steps per generation [t]
    improvement_margin: int = 10  # rounding errors by which a phase must improve the best score
    stagnation_limit: int = 30  # generations, plus D, times the accumulation factor
    median_smoothing: float = 0.5  # weight of the latest median score in its moving average
    min_spread_ratio: float = 0.6  # spread · √D per unit of height, which is 2.5 on a sphere
    coordinate_steps: tuple[float, float] = (0.05, 2.0)  # units: the shortest and the longest
    coordinate_trials: tuple[int, int] = (30, 200)  # failures per gene, before and after a success
    long_step_probability: float = 0.3  # of a coordinate step, if the gene's unit is small [t]
    small_scale_ratio: float = 1 / 16  # fraction of the largest scale [t]
    initial_accumulation: float = 4.0  # generations, in the first large-population restart
    accumulation_growth: float = 1.5  # factor per restart; IPOP-CMA-ES doubles its population
    max_accumulation: float = 256.0  # generations
    success_discount: int = 5  # divides the cost of a restart that improves the best score
    restart_radius: float = 1.3  # units: the deviation of a random restart's mean without a box
    zero_radius: float = 3.0  # units: a gene that is closer to 0 restarts around 0
    loose_box_ratio: float = 1e3  # units: a box with a larger scale does not guide a restart [t]
    travel_fraction: float = 0.25  # of a gene's distance from its start: its smallest unit [t]
    runaway_ratio: float = 2.0  # scales: with a larger unit, the search has left its start [t]
    return_probability: float = 0.75  # that a random restart then returns to the start [t]
    min_return_factor: float = 0.01  # factor of that restart's steps [t]


@dataclass(frozen=True)
class MirroredConfig:
    """Tuned on Fashion-MNIST networks, on synthetic functions, and on a linearization of MiniLM-L6
    with one pair of phrases. docs/large-models.md has the equations.
    """

    population_size: int = 32  # members
    min_default_genes: int = 1_000_000  # genes from which `adaptive` runs this strategy
    initial_sigma: float = 0.02  # scales
    sigma_range: tuple[float, float] = (1e-20, 1e12)  # scales
    max_noisy_sigma: float = 1.0  # scales
    target_curvature: float = 0.5  # slopes: sigma is adapted to hold it
    max_curvature: float = 3.0  # slopes, for one pair
    sigma_rate: float = 0.015  # log(sigma) per generation, for each measured curvature
    max_sigma_rate: float = 0.2  # log(sigma) per generation
    max_tie_fraction: float = 0.3  # of the pairs: more ties increase sigma
    tie_weight: float = 10.0  # of the excess fraction, relative to the curvature's error
    initial_signal: float = 0.03  # fraction of the slopes' variance, like the next one
    signal_range: tuple[float, float] = (0.02, 0.4)  # within which it decides the repeats
    initial_product_count: float = 50.0  # products: the weight of initial_signal
    signal_window: float = 64.0  # products times signal²: a relative error of 1/8
    signal_margin: float = 2.5  # standard errors below which a noisy signal counts as 0
    repeat_cost: float = 0.07  # signal times the odds that a seed is repeated
    min_rate_factor: float = 0.17  # the lowest learning rate times the cube root of the pairs
    min_planned_pairs: float = 300.0  # pairs
    planned_age_factor: float = 2.0  # without a budget, planned pairs per pair so far
    final_decay_fraction: float = 0.1  # of the budget, in which the lowest rate decays to 0
    repeat_weight: float = 3.0  # of a repeated slope in the merit
    merit_smoothing: float = 0.03  # weight of the latest merit in its moving average
    merit_margin: float = 0.8  # standard errors, times √ln(leaves), below which a merit counts as 0
    share_rate: float = 0.15  # log(share) per generation and unit of merit
    share_decay: float = 0.001  # of log(share) per generation
    max_log_share: float = 3.0


@dataclass(frozen=True)
class EpisodicConfig:
    """Tuned on Hopper, Ant, Pendulum and the swing-up. docs/policies.md has the equations."""

    population_size: int = 32  # members
    min_default_genes: int = 50  # genes from which `adaptive` runs this strategy on a policy
    rank_exponent: int = 4  # of a member's utility: a higher one follows fewer members
    step_length: float = 1.13  # deviations of the samples, at the default size and 100 genes
    gene_exponent: float = 0.28  # by which more genes shorten the step
    min_step_length: float = 0.6  # deviations of the samples, for any number of genes
    population_exponent: float = 0.25  # by which more pairs shorten the step
    population_ramp: float = 64.0  # generations, over which that exponent rises from 0
    step_damping: float = 0.7  # fraction of the step that is left out if no sample succeeds
    final_step_fraction: float = 0.05  # of the step, at the end of the budget
    sigma_range: tuple[float, float] = (1e-20, 1.5)  # scales
    sigma_rate: float = 0.2  # log(sigma) per generation and unit of success rate
    warmup_length: float = 4.0  # generations, in which sigma_rate is at least doubled
    success_rate: float = 0.27  # fraction of samples: the target of Rechenberg's success rule
    narrow_success_rate: float = 0.03  # the target for offsets below exploration_length
    exploration_length: float = 9.0  # scales, at the start of the budget
    min_exploration_sigma: float = 0.28  # scales: a wide network has local optima too
    score_smoothing: float = 0.15  # weight of the mean's latest score in its moving average
    reference_decay: float = 0.02  # per generation, of the best such average towards the latest


class KernelWeights(NamedTuple):
    """The prior variances of a model's terms, relative to that of its quadratic term."""

    constant: Any
    linear: Any
    prior: Any  # of the previous Hessian's multiple
    cubic: Any
    matern: Any
    noise: Any
    cubic_noise: Any  # times the third power of a row's distance
    octic_noise: Any  # times the eighth power


_LOCAL_WEIGHTS = KernelWeights(1.5e-3, 110, 5, 3e-4, 0, 4e-3, 5e-6, 3e-9)
_GLOBAL_WEIGHTS = KernelWeights(100, 25, 500, 0, 500, 0.2, 8, 0.01)


@dataclass(frozen=True)
class SurrogateConfig:
    """Tuned on BBOB at 10 genes. docs/surrogate.md has the equations."""

    max_genes: int = 100  # with more, the fitted rows hardly determine the gradient
    max_default_genes: int = 40  # up to which `adaptive` chooses the surrogate
    max_default_population: int = 64  # members, likewise
    small_budget: int = 200  # evaluations per gene, up to which it does so for a traced objective
    sequential_budget: int = 500  # likewise, up to which a sequential `map` gets small generations
    large_budget: int = 1000  # likewise, above which the genetic search alone is as good
    rows_per_coefficient: float = 1.7  # fitted rows, for each coefficient of a full quadratic
    fitted_row_range: tuple[int, int] = (24, 256)
    exponent_step: float = 0.03  # change of the Box-Cox exponent in a fit, per √(new rows)
    exponent_range: tuple[float, float] = (0.35, 2.5)
    local_weights: KernelWeights = _LOCAL_WEIGHTS
    global_weights: KernelWeights = _GLOBAL_WEIGHTS
    matern_length: float = 0.85  # whitened
    boxed_distance: float = 1.1  # scales: of the first samples, for a gene with two near bounds
    unbounded_distance: float = 0.5  # likewise, for any other gene
    polish_distance: float = 0.01  # fraction of those, after the line searches
    initial_radius: float = 1.5  # sample distances, like the next
    radius_range: tuple[float, float] = (0.54, 100.0)
    radius_growth: float = 2.7  # lengths of a successful step
    radius_decay: float = 0.95  # lengths of a step without success
    min_success_change: float = 0.32  # factor of the radius, like the next two
    max_success_change: float = 5.0
    min_failure_change: float = 0.49
    sample_distance: float = 0.27  # radii: the value that the samples' distance follows
    sample_distance_rate: float = 0.5  # fraction of the logarithmic difference, per update
    sample_shift: float = 0.72  # steps, from the center to the samples' base
    step_multipliers: tuple[float, ...] = (1.0, 2.0, 0.4, 4.0, 0.15, 1.4, 0.7, 8.0)
    metric_rate: float = 0.023  # exponent of the Hessian's inverse, per new row
    max_metric_rate: float = 0.5  # per fit
    curvature_floor: float = 0.14  # gradient norms
    max_log_curvature: float = 6.0  # from the geometric mean
    flat_growth: float = 2.0  # factor of the samples' distance, per fit to equal scores
    global_sigma: float = 0.9  # first sample distances
    model_population_size: int = 20  # samples in a generation on the model
    model_generation_rate: float = 0.09  # such generations per evaluation
    preselection_size: int = 8  # samples, of which the model chooses one for evaluation
    global_radius: float = 1.0  # whitened: of the step to the model's minimum
    line_capacity: int = 160  # positions on each gene's line
    line_length: float = 2.5  # scales on either side, at first, for a gene without near bounds
    bisection_period: int = 10  # rows on a line, of which at least one is a bisection
    bisection_margin: float = 1e-3  # mean excess scores, by which a bisection aims to improve
    separability_tolerance: float = 1e-7  # of the probes' interaction, relative to their effects
    narrowest_basin: float = 1e-4  # scales: the samples' distance, down to which a start is refined
    converged_distance: float = 1e-8  # scales
    spread_rate: float = 0.1  # weight of each score in the moving spread
    min_spread_ratio: float = 0.05  # of the distance to the best fitness, to continue a phase
    # The remaining values are evaluations for each gene, counting at least `min_counted_genes`.
    min_counted_genes: int = 5
    separable_delay: int = 10  # before a separable objective's line searches
    local_stagnation: int = 7  # without an improvement, that end a phase, like the next three
    start_stagnation: int = 25  # while no row has beaten the start, whose basin may be narrow
    line_stagnation: int = 50
    global_stagnation: int = 20
    max_phase_length: int = 200
    restart_budget: int = 250  # since the start, after which no trust region restarts


SURROGATE = SurrogateConfig()
GUIDED, COVARIANCE = GuidedConfig(), CovarianceConfig()
MIRRORED, EPISODIC = MirroredConfig(), EpisodicConfig()
