import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxevo.benchmarking import Runs
from jaxevo.benchmarking.traces import TraceRecorder


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_hitting_times_and_records_equal_a_count_of_each_evaluation(seed, budget, size, maximize):
    generator, sign, targets = np.random.default_rng(seed), 1 - 2 * maximize, np.array([20, 8, 2])
    gaps = generator.integers(1, 40, (3, 50)).astype(float)
    gaps[generator.random(gaps.shape) < 0.2] = generator.choice([np.nan, np.inf, -np.inf])
    recorder, start = TraceRecorder(3, budget, maximize, lambda _, x: sign * x <= 2), 0
    while not recorder.is_finished:
        counts = np.arange(start, start := start + size)
        recorder.add_scores(counts + 1, sign * gaps[:, counts], keeps_last=False)
    trace = recorder.build_trace()
    counts, fitness = trace.sample_scores(np.arange(1, budget + 1))
    runs = Runs("a", "p", (0, 1, 2), counts, fitness[None], np.zeros(1), maximize, 0, trace=trace)

    gaps = np.where(np.isfinite(gaps), gaps, np.inf)[:, :budget]
    for run, row in enumerate(gaps):
        times = [next((i + 1 for i, x in enumerate(row) if x <= t), np.inf) for t in targets]
        spent = int(min(times[-1], budget))
        assert runs.compute_hitting_times(targets)[run].tolist() == times
        assert trace.spent[run] == spent
        assert runs.gaps[0, run].tolist() == [row[: min(n, spent)].min() for n in counts]
