"""MiniLM on SST-2: `minimize` with its defaults, beside evosax's Open_ES on a grid of settings.

    python -m benchmarks.fine_tuning DIRECTORY --evaluations 3200 25600 --phrases 0 1 2 3
    python -m benchmarks.fine_tuning DIRECTORY --methods open_es --sigmas 3e-4 1e-3

DIRECTORY has train.tsv, dev.tsv and test.tsv. Accuracy and loss are on dev and test together. Each
run has a process of its own. Its seconds include compilation, and exclude loading and testing.
"""

import argparse
import functools
import itertools
import time
from pathlib import Path

import jax
import numpy as np
import optax

import jaxevo
from benchmarks.scale import apart, read_peak_gigabytes
from benchmarks.timing import describe_machine, print_table
from examples import minilm_sentiment
from examples.pretrained import hub

PHRASE_PAIRS = [
    minilm_sentiment.PHRASES,
    ("negative", "positive"),
    ("I hated it", "I loved it"),
    ("a boring and badly made film", "an enjoyable and well made film"),
]
REPORT_COUNT = 4  # the points of Open_ES's accuracy against time


def search_with_jaxevo(loss, weights, batches, seed, evaluations):
    yield jaxevo.minimize(loss, weights, key=seed, batches=batches, evaluations=evaluations).best


def search_with_open_es(loss, weights, batches, seed, evaluations, population, sigma, rate, impl):
    """Yield the mean REPORT_COUNT times. Adam's learning rate decays from `rate` to a tenth."""
    from evosax.algorithms import Open_ES

    generation_count, pair_count = evaluations // population, population // 2
    peer = Open_ES(
        population,
        weights,
        optimizer=optax.adam(optax.cosine_decay_schedule(rate, generation_count, 0.1)),
        std_schedule=optax.constant_schedule(np.float32(sigma)),
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def run_generation(state, key, batch):
        members, state = peer.ask(key, state, peer.default_params)
        return peer.tell(key, members, jax.vmap(loss)(members, batch), state, peer.default_params)[
            0
        ]

    key = jax.random.key(seed, impl=impl)
    state = peer.init(key, weights, peer.default_params)
    for generations in np.array_split(range(generation_count), REPORT_COUNT):
        for index in generations:
            pair_batches = batches[index * pair_count : (index + 1) * pair_count]
            # Member i and member i + pair_count are a mirrored pair.
            batch = jax.tree.map(lambda *arrays: np.stack(arrays * 2), *pair_batches)
            state = run_generation(state, jax.random.fold_in(key, index), batch)
        yield peer.get_mean(state)


def measure_run(directory, model_name, phrase_index, seed, evaluations, search, settings):
    """`search` yields the weights to test, and last its result."""
    model = hub.load_model(model_name)
    train, held_out = (
        minilm_sentiment.load_dataset([directory / name for name in names], model.tokenizer)[0]
        for names in (["train.tsv"], ["dev.tsv", "test.tsv"])
    )
    loss, evaluate_model = minilm_sentiment.create_metrics(model, PHRASE_PAIRS[phrase_index])
    batches = minilm_sentiment.sample_batches(train, evaluations, seed)
    initial = jax.device_get(evaluate_model(model.weights, held_out))
    seconds, curve, start = 0.0, [], time.perf_counter()
    for weights in search(loss, model.weights, batches, seed, evaluations, **settings):
        jax.block_until_ready(weights)
        seconds += time.perf_counter() - start
        final = jax.device_get(evaluate_model(weights, held_out))
        curve.append(f"{final['accuracy']:.1%} at {seconds:.0f} s")
        start = time.perf_counter()
    method = search.__name__.removeprefix("search_with_")
    return {
        "Method": " ".join([method, *(f"{name}={value}" for name, value in settings.items())]),
        "Model": Path(model_name).name,
        "Phrases": " / ".join(PHRASE_PAIRS[phrase_index]),
        "Seed": seed,
        "Evaluations": evaluations,
        "Start accuracy": f"{initial['accuracy']:.1%}",
        "Final accuracy": f"{final['accuracy']:.1%}",
        "Start loss": float(initial["loss"]),
        "Final loss": float(final["loss"]),
        "Seconds": round(seconds),
        "Peak GB": read_peak_gigabytes(),
        "Accuracy against time": ", ".join(curve),
    }


def parse_runs(arguments=None):
    """The arguments of `measure_run` for each combination of the command line's values."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_list = functools.partial(parser.add_argument, nargs="+")
    parser.add_argument("directory", type=Path)
    add_list("--methods", choices=["jaxevo", "open_es"], default=["jaxevo"])
    add_list("--models", default=[minilm_sentiment.MODEL])
    add_list("--phrases", type=int, choices=range(len(PHRASE_PAIRS)), default=[0])
    add_list("--seeds", type=int, default=[0])
    add_list("--evaluations", type=int, default=[3_200])
    add_list("--populations", type=int, default=[16], help="of Open_ES")
    add_list("--sigmas", type=float, default=[1e-3], help="of Open_ES")
    add_list("--learning-rates", type=float, default=[1e-4], help="of Open_ES's Adam")
    add_list("--key-impls", default=["philox4x32"], help="of Open_ES's key (fastest on a CPU)")
    options = parser.parse_args(arguments)

    grid = options.populations, options.sigmas, options.learning_rates, options.key_impls
    searches = {
        "jaxevo": [(search_with_jaxevo, {})],
        "open_es": [
            (search_with_open_es, {"population": size, "sigma": sigma, "rate": rate, "impl": impl})
            for size, sigma, rate, impl in itertools.product(*grid)
        ],
    }
    tasks = itertools.product(options.models, options.phrases, options.seeds, options.evaluations)
    return [
        (options.directory, *task, *search)
        for task in tasks
        for method in options.methods
        for search in searches[method]
    ]


if __name__ == "__main__":
    runs = parse_runs()
    print(describe_machine(), end="\n\n")
    print_table(apart(measure_run, *run) for run in runs)
