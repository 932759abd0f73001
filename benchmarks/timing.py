"""Timing that is shared by the speed benchmarks."""

import argparse
import dataclasses
import functools
import time
from statistics import median

import jax
import jax.numpy as jnp


def sphere(params):
    """The cheap objective: the sum of squares of a vector or of a pytree."""
    return sum(jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(params))


def replace_operators(optimizer, **operators):
    strategy = optimizer.strategy
    strategy = dataclasses.replace(strategy, operators=strategy.operators._replace(**operators))
    return optimizer.replace(strategy=strategy, alternatives=())


def describe_machine():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


class Scanned:
    """`step(state) -> state`, compiled as one scan with its state donated."""

    def __init__(self, step, state, generations):
        def run(state):
            return jax.lax.scan(lambda state, _: (step(state), None), state, length=generations)[0]

        self.state, self.generations = jax.tree.map(jnp.copy, state), generations
        start = time.perf_counter()
        self.program = jax.jit(run, donate_argnums=0).lower(self.state).compile()
        self.compile_seconds = time.perf_counter() - start

    @property
    def peak_bytes(self):
        """The program's arguments, results and scratch space, by the compiler's own account."""
        use = self.program.memory_analysis()
        held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
        return held + use.temp_size_in_bytes

    def __call__(self):
        self.state = jax.block_until_ready(self.program(self.state))


def compile_optimizer_scan(optimizer, params, generations, objective=sphere):
    def step(state):
        return optimizer.step(state, objective)[0]

    return Scanned(step, optimizer.init(0, params), generations)


def create_peer_step(peer, settings):
    """One generation of an evosax algorithm, as a function of `(key, state)`."""
    score = jax.jit(jax.vmap(sphere))

    def step(carry):
        key, key_ask, key_tell = jax.random.split(carry[0], 3)
        candidates, state = peer.ask(key_ask, carry[1], settings)
        return key, peer.tell(key_tell, candidates, score(candidates), state, settings)[0]

    return step


def create_simple_ga(size, genes):
    """evosax's SimpleGA with crossover on, as `start(key)` and `step(carry)`."""
    from evosax.algorithms import SimpleGA

    peer = SimpleGA(size, jnp.zeros(genes))
    settings = peer.default_params.replace(crossover_rate=0.5)

    def start(key):
        population = jax.random.normal(key, (size, genes))
        return key, peer.init(key, population, jax.vmap(sphere)(population), settings)

    return start, create_peer_step(peer, settings)


def create_open_es(size, genes):
    """evosax's Open_ES with its defaults, likewise."""
    from evosax.algorithms import Open_ES

    peer = Open_ES(size, jnp.zeros(genes))

    def start(key):
        return key, peer.init(key, jnp.ones(genes), peer.default_params)

    return start, create_peer_step(peer, peer.default_params)


def compile_peer_scan(create_peer, size, genes, generations, impl="threefry2x32"):
    """A peer that draws from a key of the given implementation."""
    start, step = create_peer(size, genes)
    return Scanned(step, jax.jit(start)(jax.random.key(0, impl=impl)), generations)


compile_simple_ga_scan = functools.partial(compile_peer_scan, create_simple_ga)


def measure_median_seconds(runs, repeats=5):
    """The median time of a generation in each run. They take turns, so drift hits all alike."""
    times = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - start) / run.generations)
    return {name: median(each[1:]) for name, each in times.items()}


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table, each as soon as it comes."""
    done = []
    for row in rows:
        if not done:
            print("| " + " | ".join(row) + " |\n" + "| --- " * len(row) + "|")
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row.values())
        print("| " + " | ".join(cells) + " |", flush=True)
        done.append(row)
    print()
    return done


def print_chosen_tables(description, *tables):
    """Print the rows of each function that the command line names, or of all of them."""
    by_name = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", choices=list(by_name))
    chosen = parser.parse_args().tables or by_name
    print(describe_machine(), end="\n\n")
    for name in chosen:
        print_table(by_name[name]())
