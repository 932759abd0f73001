"""The constants of the niching strategy. docs/niching.md describes the method."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NichingConfig:
    """Tuned on functions 8 and 9 of CEC 2013, on its functions 14 to 20 with other shifts and
    rotations, and on small smooth problems with wide bounds or constraints.

    A length is in scales of the genes. A pair named "range" is sampled for each episode.
    """

    population_size: int = 72  # about this many rows, in whole lanes
    capacity: int = 512  # entries of the archive
    max_genes: int = 256  # a larger covariance takes too long to learn
    source_shares: tuple[float, ...] = (0.2, 0.4, 0.2, 0.2)  # of the evaluations, by `Source`

    # Near 0, the magnitude of a gene limits its scale.
    scale_per_magnitude: float = 10.0
    min_local_scale: float = 1e-6  # lengths
    min_local_ratio: float = 1e-3  # of the largest local scale of a row, in lengths

    # Random starts
    steepness_probability: float = 0.3  # that it selects a sampled start, and not the fitness
    sample_range: tuple[float, float] = (10.0, 150.0)  # rows per gene, from which it selects
    max_distant_candidates: int = 32  # points, of which the most isolated one is the start
    max_unbounded_width: float = 8.0  # lengths: the deviation of samples without a box
    max_box_scale: float = 1e12  # lengths: wider bounds count as infinite
    sigma_range: tuple[float, float] = (0.002, 0.9)  # lengths
    min_sigma: float = 1e-5  # lengths: of a first step, also next to a solution
    sigma_gene_exponent: float = 1.5  # by which more genes raise the lower end of that range
    sigma_per_distance: float = 0.4  # the longest first step, per distance to a solution
    zoom_probability: float = 0.5  # that a distant start is sampled around a solution
    zoom_range: tuple[float, float] = (0.25, 1.5)  # magnitudes of one of its genes: the deviation
    zoom_limits: tuple[float, float] = (1e-7, 0.3)  # lengths: beyond them, all is sampled
    independent_probability: float = 0.4  # that a distant search has no taboo region
    independent_ratio: float = 0.3  # its highest random factor of `duplicate_distance`
    taboo_count: int = 12  # solutions
    taboo_range: tuple[float, float] = (0.55, 1.05)  # distances from the start to a solution
    taboo_generations: tuple[int, int] = (10, 3)  # a constant, and a term for each gene
    taboo_core: float = 0.6  # radii: a search that gets this close to the center is discarded
    taboo_collapse: float = 0.2  # initial step sizes: with shorter ones, a taboo has trapped it

    # Starts from a parent. A pair has a value for a perturbation and one for a difference.
    min_steepness: float = 0.02  # fitness scales: a lower one raises no priority
    max_steepness: float = 1.5  # fitness scales: an entry with a higher one is no parent
    visit_exponents: tuple[float, float] = (0.7, 0.6)  # by which visits count as steepness
    solution_parent_probability: float = 0.1  # while a local optimum can be the parent
    initial_perturbation: float = 10.0  # step sizes of the entry
    max_perturbation: float = 0.4  # lengths
    min_perturbation: float = 1e-3  # local scales of a solution
    perturbation_spread: float = 1.6  # the largest random factor of sigma
    return_factor: float = 3.0  # of sigma, after a search that returned to its parent
    escape_factor: float = 0.6  # likewise, after one that reached another known optimum
    neighbor_factors: tuple[float, float] = (1.2, 1.6)  # of sigma and accumulation, otherwise
    initial_accumulation: float = 0.2  # generations per gene, plus 1
    max_accumulation: float = 1.0  # likewise
    neighbor_count: int = 12  # entries
    neighbor_isolation_range: tuple[float, float] = (0.003, 0.3)  # the least, per the parent's
    neighbor_gap_range: tuple[float, float] = (0.01, 0.5)  # fitness scales above the parent
    trial_count: int = 64  # differences for one start
    trial_slack: float = 0.03  # fitness scales by which a start may be worse than its parent
    trial_sigma: float = 0.03  # distances from a trial to its parent
    trial_novelty: float = 0.08  # likewise: a trial that is closer to an entry is not evaluated

    # The local search
    duplicate_distance: float = 0.7  # initial distances to an entry, times a random factor
    duplicate_step: float = 0.3  # initial step lengths that are added to that distance
    resolution: float = 5.0  # step sizes of a local optimum: the most for that step length
    gap_ratio: float = 0.08  # of the gap: with a lower variation, the best cannot be reached
    local_sigma: float = 0.1  # initial step sizes: with shorter ones, the mean has momentum
    max_accumulated_sigma: float = 2.0  # initial step sizes, while generations are accumulated
    smoothness_interval: float = 4.0  # factor of the step size between two tests of smoothness
    smooth_variation_ratio: float = 7.0  # over that interval: 16 on a quadratic, and 4 on a cone
    backtrack_factor: float = 0.3  # of the steps, while no sample is better than an elitist start
    stagnation_limit: int = 30  # generations, plus D, times the accumulation factor
    displacement: float = 10.0  # variations by which the samples may trail the best one so far
    converged_variation: float = 1e-12  # fitness scales
    converged_sigma: float = 1e-6  # local scales
    stalled_sigma: float = 3e-3  # lengths: with shorter steps, stagnation is convergence
    constraint_margin: float = 0.5  # of the augmented Lagrangian, in deviations of a constraint
    flat_generations: int = 3  # with a negligible variation, that are convergence
    max_failed_generations: int = 4  # in which every sample fails

    # The solutions
    rounding_errors: float = 16.0  # machine epsilons of the fitness
    uncertainty_factor: float = 32.0  # variations of the last generations
    max_uncertainty: float = 1e-5  # fitness scales, or the square root of the machine epsilon
    min_infeasible_length: float = 0.02  # of a segment that infeasible points can divide
    chord_depth: float = 100.0  # margins: a lower infeasible score divides any segment
    test_count: int = 3  # the nearest solutions from which a hill must separate a new one


NICHING = NichingConfig()
