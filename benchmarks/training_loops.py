"""What it costs to drive the optimizer through optax, from Python, and under `vmap`.

python -m benchmarks.training_loops [through_optax] [ask_and_tell] [many_seeds]
"""

import resource

import jax
import jax.numpy as jnp
import optax

import jaxevo
from benchmarks.timing import (
    Scanned,
    compile_optimizer_scan,
    create_simple_ga,
    measure_median_seconds,
    print_chosen_tables,
    sphere,
)


def compile_optax_scan(optimizer, params, generations):
    tx = jaxevo.as_optax(optimizer, 0)

    def step(carry):
        params, state = carry
        updates, state = tx.update(None, state, params, value_fn=sphere)
        return optax.apply_updates(params, updates), state

    return Scanned(step, (params, tx.init(params)), generations)


def through_optax():
    for size, genes, generations in [(64, 32, 2_000), (1_024, 1_000, 50), (256, 65_536, 8)]:
        row = {"N × D": f"{size:,} × {genes:,}"}
        for name, rescore in (("with rescoring", True), ("without", False)):
            setting = jaxevo.published(size, rescore=rescore), jnp.ones(genes), generations
            runs = {"step": compile_optimizer_scan(*setting), "optax": compile_optax_scan(*setting)}
            seconds = measure_median_seconds(runs, 7)
            row[f"as_optax / step, {name}"] = seconds["optax"] / seconds["step"]
        yield row


class FromPython:
    """`ask`, the objective and `tell` as three calls from a Python loop."""

    def __init__(self, ask, tell, state, generations):
        self.ask, self.tell, self.generations = ask, tell, generations
        self.score, self.state = jax.jit(jax.vmap(sphere)), jax.tree.map(jnp.copy, state)
        self.candidates = jnp.zeros_like(state.population.rows)

    def __call__(self):
        for _ in range(self.generations):
            self.candidates, self.state = self.ask(self.candidates, self.state)
            self.state, _ = self.tell(self.state, self.candidates, self.score(self.candidates))
            jax.block_until_ready(self.state)


def count_page_faults(run):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    run()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) // run.generations


def ask_and_tell(size=256, genes=65_536, generations=8):
    optimizer, params = jaxevo.published(size, rescore=False), jnp.ones(genes)

    def ask(old_candidates, state):
        return optimizer.ask(state)

    tell = jax.jit(optimizer.tell, donate_argnums=0)
    ways = {
        "as they are": (ask, optimizer.tell),
        "jitted": (jax.jit(ask), jax.jit(optimizer.tell)),
        "jitted, state donated": (jax.jit(ask, donate_argnums=1), tell),
        "and old candidates donated": (jax.jit(ask, donate_argnums=(0, 1), keep_unused=True), tell),
    }
    runs = {"scanned step": compile_optimizer_scan(optimizer, params, 2 * generations)}
    for name, way in ways.items():
        runs[name] = FromPython(*way, optimizer.init(0, params), generations)
    seconds = measure_median_seconds(runs, 3)
    for name, run in runs.items():
        yield {
            f"ask and tell, {size:,} × {genes:,}": name,
            "ms": 1e3 * seconds[name],
            "vs scanned": seconds[name] / seconds["scanned step"],
            "page faults a generation": count_page_faults(run),
        }


def compile_vmapped_simple_ga(seeds, size, genes, generations):
    """On its default key. Vmapped on a threefry4x32 key, it did not compile in nine minutes."""
    start, step = create_simple_ga(size, genes)
    keys = jax.random.split(jax.random.key(0), seeds)
    return Scanned(jax.vmap(step), jax.jit(jax.vmap(start))(keys), generations)


def many_seeds(seeds=64, size=64, genes=32, generations=100):
    optimizer = jaxevo.published(size, rescore=False)
    states = jax.vmap(optimizer.init, (0, None))(jnp.arange(seeds), jnp.ones(genes))
    step = jax.vmap(lambda state: optimizer.step(state, sphere)[0])
    runs = {
        "jaxevo": Scanned(step, states, generations),
        "SimpleGA": compile_vmapped_simple_ga(seeds, size, genes, generations),
    }
    seconds = measure_median_seconds(runs)
    for name, each in seconds.items():
        yield {
            f"{seeds} seeds at {size} × {genes}": name,
            "ms": 1e3 * each,
            "vs jaxevo": each / seconds["jaxevo"],
        }


if __name__ == "__main__":
    print_chosen_tables(__doc__, through_optax, ask_and_tell, many_seeds)
