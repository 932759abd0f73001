"""Milliseconds for a generation on DTLZ2 with 1,000 and 10,000 members, beside two NSGA-IIs.

    python -m benchmarks.pareto_speed

It needs `pip install pymoo evox`. EvoX runs on PyTorch, both eagerly and compiled. Each figure is
the median of a few generations after the first three. jaxevo is also timed after 100 generations,
when all members are in one front, which is its slowest case. The ratios use its slower figure.
"""

import argparse
import time
from statistics import median

import jax
import numpy as np

import jaxevo
from benchmarks.timing import describe_machine, print_table

WARMUP_COUNT = 3
LATE_WARMUP_COUNT = 100


def create_jaxevo_step(size, problem):
    optimizer = jaxevo.pareto(problem.directions, size, lower=0.0, upper=1.0)
    state = optimizer.init(0, np.zeros(problem.dimension, np.float32))
    compiled = jax.jit(lambda state: optimizer.step(state, problem)[0], donate_argnums=0)

    def run_generation():
        nonlocal state
        state = jax.block_until_ready(compiled(state))

    return run_generation


def create_pymoo_step(size, problem):
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.problems import get_problem

    peer_problem = get_problem("dtlz2", n_var=problem.dimension, n_obj=len(problem.directions))
    return NSGA2(size).setup(peer_problem, termination=("n_gen", 1000), seed=0).next


def create_evox_step(size, problem, is_compiled=False):
    import evox
    import torch
    from evox.problems.numerical import DTLZ2

    is_gpu = jax.default_backend() == "gpu"
    torch.set_default_device("cuda" if is_gpu else "cpu")
    count, lower = len(problem.directions), torch.zeros(problem.dimension)
    algorithm = evox.algorithms.NSGA2(size, count, lower, lower + 1)
    peer_problem = DTLZ2(problem.dimension, count)
    workflow = evox.workflows.StdWorkflow(algorithm, peer_problem)
    workflow.init_step()
    step = evox.compile(workflow.step) if is_compiled else workflow.step

    def run_generation():
        step()
        if is_gpu:
            torch.cuda.synchronize()

    return run_generation


PEERS = {
    "pymoo": create_pymoo_step,
    "evox": create_evox_step,
    "evox-compiled": lambda size, problem: create_evox_step(size, problem, is_compiled=True),
}


def measure_milliseconds(run_generation, warmup_count, options):
    durations = []
    for _ in range(warmup_count + options.repeats):
        start = options.clock()
        run_generation()
        durations.append(options.clock() - start)
    return 1e3 * median(durations[warmup_count:])


def compare_libraries(size, objective_count, options):
    problem = jaxevo.problems.dtlz(2, objective_count)
    step = create_jaxevo_step(size, problem)
    early, late = (
        measure_milliseconds(step, x, options) for x in (WARMUP_COUNT, LATE_WARMUP_COUNT)
    )
    row = {"Members": size, "Objectives": objective_count, "jaxevo": early, "jaxevo, late": late}
    for name in options.peers:
        duration = measure_milliseconds(PEERS[name](size, problem), WARMUP_COUNT, options)
        row[name] = f"{duration:,.1f} ({duration / max(early, late):.1f}×)"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS], default=[*PEERS])
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 10_000])
    parser.add_argument("--objectives", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="measure the CPU time of all threads, on a machine that is not idle",
    )
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    cases = ((size, count) for size in options.sizes for count in options.objectives)
    print_table(compare_libraries(*case, options) for case in cases)


if __name__ == "__main__":
    main()
