"""One generation of `published(rescore=False)` beside evosax's SimpleGA, on a cheap objective.

python -m benchmarks.throughput [--shapes 64x32 ...] [--json FILE]
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxevo
from benchmarks.timing import (
    Scanned,
    compile_optimizer_scan,
    compile_simple_ga_scan,
    describe_machine,
    measure_median_seconds,
    print_table,
)

SHAPES = ["64x32", "16384x64", "1024x1000", "256x65536", "64x1000003"]
LEAVES = 50
ACCELERATOR_SHAPES = [*SHAPES, "1024x131072", "1024x1048576"]


def choose_generation_count(size, genes):
    """Enough that a call's own cost, which includes mapping its scratch memory, is spread thin."""
    genes_a_call = 10**8 if jax.default_backend() == "cpu" else 10**10
    return min(5000, max(8, genes_a_call // (size * (genes + 200))))


def measure(size, genes, repeats):
    generations, start = choose_generation_count(size, genes), jnp.ones(genes)
    optimizer = jaxevo.published(size, rescore=False)
    runs = {
        "jaxevo": compile_optimizer_scan(optimizer, start, generations),
        "shipped": compile_simple_ga_scan(size, genes, generations),
        "fast key": compile_simple_ga_scan(size, genes, generations, "threefry4x32"),
        "pass": Scanned(lambda rows: 1 - rows, jnp.zeros((size, genes)), generations),
    }
    if genes >= 20 * LEAVES and size * genes <= 10**8:
        model = jnp.array_split(start, LEAVES)
        runs["leaves"] = compile_optimizer_scan(optimizer, model, generations)
    seconds, population = measure_median_seconds(runs, repeats), 4 * size * genes
    return {
        "N × D": f"{size:,} × {genes:,}",
        "ms": 1e3 * seconds["jaxevo"],
        "ns a gene": 1e9 * seconds["jaxevo"] / (size * genes),
        "vs SimpleGA": seconds["shipped"] / seconds["jaxevo"],
        "vs its faster key": seconds["fast key"] / seconds["jaxevo"],
        "in read-write passes": seconds["jaxevo"] / seconds["pass"],
        f"{LEAVES} leaves vs 1": seconds["leaves"] / seconds["jaxevo"] if "leaves" in runs else "",
        "populations": runs["jaxevo"].peak_bytes / population,
        "SimpleGA's": runs["shipped"].peak_bytes / population,
        "compile s": runs["jaxevo"].compile_seconds,
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    on_cpu = jax.default_backend() == "cpu"
    parser.add_argument("--shapes", nargs="+", default=SHAPES if on_cpu else ACCELERATOR_SHAPES)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    print(describe_machine(), end="\n\n")
    shapes = (map(int, shape.split("x")) for shape in options.shapes)
    rows = print_table(measure(*shape, options.repeats) for shape in shapes)
    if options.json:
        options.json.write_text(json.dumps({"machine": describe_machine(), "rows": rows}, indent=1))
    return rows


if __name__ == "__main__":
    main()
