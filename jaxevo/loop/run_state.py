"""The state of one run, and the steps that advance it."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Members, Scores
from jaxevo.core.members import copy_best, derive_keys, get_elites, select_member
from jaxevo.core.state import State
from jaxevo.evaluation.objective import split_observed
from jaxevo.loop import target
from jaxevo.loop.batches import MAX_PAIRED_DRAW_COUNT, Batch, BatchQueue
from jaxevo.loop.budget import update_budget
from jaxevo.loop.history import History
from jaxevo.loop.result import Result, StopReason
from jaxevo.loop.runner import Runner
from jaxevo.loop.stopping import MAX_GENERATIONS, EarlyStoppingState, StopCriteria
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.row_order import replace_settings
from jaxevo.optimizers.solutions import get_solutions

FINAL_CANDIDATE_COUNT = 4  # the members that are scored again at the end of a noisy run

# A mirrored search compares its mean with the start alone. A small gain needs many draws to show.
_PAIRED_DRAW_FRACTION = 0.02  # of the evaluations

# A run whose last generations all failed has failed. It takes more of them where the best member
# is not among the failures, since the children may only be infeasible.
_FINAL_OUTAGE_LENGTH, _UNVERIFIED_FINAL_OUTAGE_LENGTH = 2, 10


class ValidatedMember(NamedTuple):
    """A member with its scores, both to be minimised, and the generation that it came from."""

    member: Members
    fitness: float
    validation: float
    generation: int


@dataclasses.dataclass(eq=False)
class Run:
    """The stop criteria count from the run's initial state, and not from a later checkpoint."""

    state: State
    optimizer: Optimizer
    runner: Runner
    batches: BatchQueue
    criteria: StopCriteria
    validate: Callable[[PyTree], Any] | None
    is_random: bool  # whether the objective gets a key, batches or statistics that may change
    start_time: float  # from `time.monotonic`
    params: dataclasses.InitVar[PyTree] = None  # the model from which `state` was just created

    def __post_init__(self, params: PyTree) -> None:
        self.history = History()
        self.first_generation = self.validated_at = self.generation
        self.first_evaluations = self.evaluations
        self.is_unavailable = False  # whether the objective failed before the first generation
        self.reset_progress(params)
        self.start: Members | None = self.validated_member.member if self.validate else None
        minimum = self.state.candidate_count + self._reserved_evaluations
        scores_start = self.is_noisy or self.state.spec.constraint_count
        minimum += bool(self.validate and scores_start and self.runner.calls_host)
        if self.criteria.evaluations < minimum:
            raise ValueError(
                f"evaluations must be at least {minimum}, enough for one generation, but it is "
                f"{self.criteria.evaluations}."
            )

    def reset_progress(self, params: PyTree = None) -> None:
        """Count `patience` from this generation, with the best member in the role of the start."""
        self._reset_stopping()
        self.validated_member = self._get_best()._replace(member=copy_best(self.state, params))

    def _reset_stopping(self) -> None:
        criteria = self.criteria._replace(patience=math.inf) if self.validate else self.criteria
        self.stopping = EarlyStoppingState.create(self.state, criteria)
        self.estimate: target.FitnessEstimate | None = None

    @property
    def generation(self) -> int:
        return int(self.state.generation)

    @property
    def evaluations(self) -> int:
        return self.state.read_evaluation_count()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start_time

    @property
    def is_noisy(self) -> bool:
        return self.is_random or (self.runner.calls_host and self.state.spec.rescore)

    @property
    def detects_noise(self) -> bool:
        """Whether the objective is taken to be deterministic only until it shows otherwise."""
        is_automatic = not self.runner.is_compiled and self.optimizer.rescore is None
        return is_automatic and not self.is_noisy

    @property
    def available_evaluations(self) -> float:
        """What `evaluations` still allows, beside the final draws."""
        return self._unspent_evaluations - self._reserved_evaluations

    @property
    def _unspent_evaluations(self) -> float:
        return self.first_evaluations + self.criteria.evaluations - self.evaluations

    @property
    def _reserved_evaluations(self) -> int:
        """For the final draws, which cost a generation, or a few percent of a mirrored search."""
        draw_count = min(len(self.state.fitness) // FINAL_CANDIDATE_COUNT, 16)
        if self.state.pair_count:
            limit, spent = self.criteria.evaluations, self.evaluations - self.first_evaluations
            share = _PAIRED_DRAW_FRACTION * (limit if math.isfinite(limit) else spent)
            draw_count = max(draw_count, min(int(share), MAX_PAIRED_DRAW_COUNT))
        return self._final_candidate_count * draw_count if self.is_noisy else 0

    @property
    def _final_candidate_count(self) -> int:
        return 2 if self.state.pair_count else FINAL_CANDIDATE_COUNT

    def _get_allowed_generations(self) -> tuple[float, float]:
        """The generations that `generations` and `evaluations` still allow."""
        last = min(self.first_generation + self.criteria.generations, MAX_GENERATIONS)
        available = self.available_evaluations
        affordable = available if math.isinf(available) else available // self.state.candidate_count
        return last - self.generation, affordable

    def get_remaining_generations(self) -> int:
        return int(max(0, min(self._get_allowed_generations())))

    def get_stop_reason(self) -> StopReason | None:
        """The first criterion that is met, of those that do not depend on time."""
        by_generations, by_evaluations = self._get_allowed_generations()
        age = self.validated_at - self.validated_member.generation if self.validate else 0
        is_stagnant = age >= self.criteria.patience and not self.stopping.failure_streak
        if self.is_unavailable or self.stopping.has_failed(float(self.state.best.score)):
            return "failed"
        if target.is_target_reached(self):
            return "target"
        convergence = self.stopping.convergence
        if convergence and convergence.has_fitness_converged(self.state):
            return "fitness_tolerance"
        if convergence and convergence.have_parameters_converged():
            return "parameter_tolerance"
        if self.stopping.is_patience_exceeded(self.generation) or is_stagnant:
            return "patience"
        if by_generations <= 0:
            return "generations"
        if by_evaluations <= 0:
            return "evaluations"
        return None if self.batches.peek(1) else "batches"

    def run_generations(self, count: int) -> int:
        """Run at most `count` generations, and return their number."""
        runner, detects_noise = self.runner, self.detects_noise
        is_start_unscored = self._is_start_selected() and math.isinf(self.validated_member.fitness)
        generation_limit = self.get_remaining_generations()
        runner.set_limits(generation_limit, self.available_evaluations)
        runner.set_noise_detection(detects_noise)
        count = 1 if is_start_unscored else min(count, generation_limit)
        self.state, self.stopping, rows = runner.run_generations(
            self.state, self.stopping, self.batches, count
        )
        remaining = self.generation - rows["generation"].astype(np.int64)
        rows["evaluations"] = self.evaluations - remaining * self.state.candidate_count
        if self.validate:
            if "validation" in rows:
                rows["aux/validation"] = rows["validation"]
            rows["validation"] = np.full(len(rows["generation"]), np.nan)
        self.history.extend(rows)
        if is_start_unscored:
            self._record_start_fitness()
        if detects_noise and runner.has_seen_noise():
            self.enable_rescoring()
        return len(rows["generation"])

    def _record_start_fitness(self) -> None:
        if (fitness := self.runner.get_start_fitness(self.state)) is None:
            return
        start = self.validated_member._replace(fitness=fitness)
        self.validated_member = start if math.isfinite(fitness) else self._retain(self._get_best())

    def count_evaluations(self, count: int) -> None:
        """Add evaluations that are part of no generation."""
        self.state = self.state.add_evaluations(count)
        self.history.set_latest("evaluations", self.evaluations)

    def enable_rescoring(self) -> None:
        """Treat the objective as noisy from now on."""
        if self.optimizer.strategy.has_solutions:
            raise ValueError(
                "objective gave two scores for the same member, and a set of solutions would keep "
                "the luckiest draws. Fix its seeds, or pass rescore=False to accept each draw."
            )
        self.state = replace_settings(self.state, rescore=True)
        self._reset_stopping()
        update_budget(self, may_shrink=False)

    def validate_start(self) -> None:
        """Let the start compete with the validated members, so that no result is worse."""
        start, self.start = self.start, None
        if start is None or self.is_unavailable:
            return
        validation = self.compute_validation(start)
        if validation >= self.validated_member.validation:
            return
        is_first = self.generation == self.first_generation
        fitness = float(self.state.best.fitness) if is_first else math.inf
        is_constrained = self.state.spec.constraint_count > 0
        needs_score = is_constrained or self.state.spec.rescore or self.state.strategy.is_evaluated
        if math.isinf(fitness) and needs_score:
            key = derive_keys(self.state, 1)[0]
            fitness = float(self._compute_feasible_scores([start], key, self.batches.latest)[0])
            self.count_evaluations(int(is_first and self.runner.calls_host))
            will_retry = is_first and not (self.runner.is_compiled or is_constrained)
            if math.isinf(fitness) and not will_retry:
                return
        self.validated_member = ValidatedMember(start, fitness, validation, self.generation)

    def run_validation(self) -> None:
        """Score the best member on any held-out data, and keep it if none did better."""
        if self.validate and not self.is_unavailable:
            best = self._validate_member(self._get_best())
            self.history.set_latest("validation", self.state.apply_sign(best.validation))
            is_valid = math.isfinite(best.validation)
            if is_valid and self._select_result(best, self.validated_member) is best:
                self.validated_member = self._retain(best)
        self.validated_at = self.generation

    def compute_validation(self, member: Members) -> float:
        """The score of `validate`, to be minimised, with inf for a failure."""
        if self.validate is None:
            return math.inf
        output = self.validate(self.runner.get_model(self.state, member))
        score = np.asarray(split_observed(output)[0])
        if score.size != 1 or not jnp.issubdtype(score.dtype, jnp.number):
            raise TypeError(f"validate must return one number, but it returned {output!r}.")
        score = self.state.apply_sign(float(score.item()))
        return score if math.isfinite(score) else math.inf

    def get_reference_members(self) -> list[Members]:
        """The best member, the next best of the population, and any validated one."""
        if math.isinf(self.validated_member.validation):
            return [get_elites(self.state, FINAL_CANDIDATE_COUNT)]
        return [get_elites(self.state, FINAL_CANDIDATE_COUNT - 1), self.validated_member.member]

    def compute_scores(self, groups: list[Members], key: Array, batch: Batch) -> np.ndarray:
        """Scores to be minimised, with inf for a failure."""
        scores = self.state.apply_sign(self.evaluate_groups(groups, key, batch).fitness)
        return np.where(np.isfinite(scores), scores, np.inf)

    def _compute_feasible_scores(
        self, groups: list[Members], key: Array, batch: Batch
    ) -> np.ndarray:
        return self.get_feasible_fitness(self.evaluate_groups(groups, key, batch))

    def get_feasible_fitness(self, scores: Scores) -> np.ndarray:
        """The fitness to be minimised, with inf for a failed or infeasible member."""
        fitness = self.state.apply_sign(scores.fitness)
        is_feasible = scores.constraints is None or np.all(scores.constraints <= 0, -1)
        return np.where(np.isfinite(fitness) & is_feasible, fitness, np.inf)

    def evaluate_groups(self, groups: list[Members], key: Array, batch: Batch) -> Scores:
        """All fields of the scores, as NumPy arrays in the objective's own signs."""
        parts = [self.runner.compute_scores(self.state, members, key, batch) for members in groups]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def finalize_result(self, reason: StopReason) -> Result:
        """The final result. It does not modify the run, so an extension continues identically."""
        best, validated = self._get_best(), self.validated_member
        if reason == "failed" or not math.isfinite(self.state.best.score):
            has_run = reason == "failed" or self.history.row_count
            best = best if self.is_unavailable else self._validate_member(best)
            return self.get_result("failed" if has_run else reason, best)
        is_verified = self.state.spec.rescore or not self.runner.is_compiled
        outage_length = _FINAL_OUTAGE_LENGTH if is_verified else _UNVERIFIED_FINAL_OUTAGE_LENGTH
        is_in_outage = self.stopping.failure_streak >= outage_length

        if math.isinf(best.fitness):  # No feasible member was scored.
            return self.get_result("failed" if is_in_outage else reason)

        estimate = self.estimate if reason == "target" else None
        spent = int(max(0, min(self._reserved_evaluations, self._unspent_evaluations)))
        draw_count = spent // self._final_candidate_count
        if estimate and math.isinf(validated.validation):
            draw_count = 0
        if draw_count:
            # Without a validated member, the last one is the start.
            groups = [get_elites(self.state, FINAL_CANDIDATE_COUNT - 1), validated.member]
            means = self._estimate_fitness(groups, draw_count)
            is_in_outage = self.stopping.failure_streak > 0 and np.isinf(means).all()
            best_index = int(np.argmin(means if math.isinf(validated.validation) else means[:-1]))
            if math.isfinite(means[best_index]) and not estimate:
                is_start = best_index == len(means) - 1
                member = groups[1] if is_start else select_member(self.state, groups[0], best_index)
                best = best._replace(member=member, fitness=float(means[best_index]))
            if math.isfinite(means[-1]):
                validated = validated._replace(fitness=float(means[-1]))
        if estimate:
            best = best._replace(fitness=estimate.mean)
        if self.is_noisy or self.validated_at < self.generation:
            best = self._validate_member(best)
        result = self.get_result("failed" if is_in_outage else reason, best, validated)
        evaluations = result.evaluations + self._final_candidate_count * draw_count
        return dataclasses.replace(result, evaluations=evaluations)

    def get_result(
        self,
        reason: StopReason,
        best: ValidatedMember | None = None,
        validated: ValidatedMember | None = None,
    ) -> Result:
        """The result so far. Its state is the run's own, which the next chunk donates."""
        best = self._select_result(best or self._get_best(), validated or self.validated_member)
        has_missed = math.isfinite(self.criteria.target) and not target.is_target_reached(self)
        validation = self.state.apply_sign(best.validation)
        fitness, violation = best.fitness, self.state.best.violation
        if violation is not None:
            is_feasible = math.isfinite(fitness)
            fitness = fitness if is_feasible else float(self.state.best.score)
            violation = 0.0 if is_feasible else float(violation)
        found = get_solutions(self.state, self.optimizer.strategy, not self.runner.is_compiled)
        solutions, scores = found or (None, None)
        return Result(
            best=self.runner.get_model(self.state, best.member),
            fitness=self.state.apply_sign(fitness),
            validation=validation if math.isfinite(validation) else None,
            history=self.history.get_columns(),
            state=self.state,
            generations=self.generation,
            evaluations=self.evaluations,
            seconds=self.seconds,
            stop_reason=reason,
            success=math.isfinite(best.fitness) and not has_missed and reason != "failed",
            solutions=solutions,
            scores=scores,
            violation=violation,
        )

    def _estimate_fitness(self, groups: list[Members], draw_count: int) -> np.ndarray:
        """The mean of each member's finite draws, or inf for a member without any."""
        batches = self.batches.peek_unstacked(draw_count) or self.batches.get_recent()
        draws = [
            self._compute_feasible_scores(groups, key, batches[index % len(batches)])
            for index, key in enumerate(derive_keys(self.state, draw_count))
        ]
        is_finite = np.isfinite(np.array(draws))
        totals, counts = np.sum(draws, 0, float, where=is_finite), is_finite.sum(0)
        return np.where(counts > 0, totals / np.maximum(counts, 1), np.inf)

    def _get_best(self) -> ValidatedMember:
        fitness = float(self.state.best.fitness)
        return ValidatedMember(get_elites(self.state, 1), fitness, math.inf, self.generation)

    def _retain(self, best: ValidatedMember) -> ValidatedMember:
        """The state's best member, with arrays that the next chunk does not donate."""
        return best._replace(member=copy_best(self.state))

    def _validate_member(self, candidate: ValidatedMember) -> ValidatedMember:
        if not math.isfinite(candidate.fitness):
            return candidate
        return candidate._replace(validation=self.compute_validation(candidate.member))

    def _is_start_selected(self) -> bool:
        is_validated = math.isfinite(self.validated_member.validation)
        return is_validated and self.validated_member.generation == self.first_generation

    def _select_result(self, best: ValidatedMember, validated: ValidatedMember) -> ValidatedMember:
        """The one with the better validation. The earlier wins a tie, unless it is the start."""
        if math.isinf(validated.validation):
            return best
        if validated.validation == best.validation:
            return best if self._is_start_selected() else validated
        return validated if validated.validation < best.validation else best
