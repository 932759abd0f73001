"""Whole generations on large models, against plain inference on as many rows.

    python -m benchmarks.large_models [cpu]                     # on a CPU
    python -m benchmarks.large_models [decoder seven_billion]   # on a GPU

Inference is the same loss, jitted, with one set of weights. A decoder's rows are its tokens. All
weights are random. A GPU's peak memory is the process's so far, so run one table at a time.
"""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxevo
from benchmarks.scale import apart, read_peak_gigabytes
from benchmarks.timing import Scanned, measure_median_seconds, print_chosen_tables
from examples.pretrained import llama


def create_config(layer_count, width, mlp_width, head_count, kv_head_count, vocabulary_size):
    return {
        "num_hidden_layers": layer_count,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": head_count,
        "num_key_value_heads": kv_head_count,
        "vocab_size": vocabulary_size,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }


SMALL_DECODER = create_config(4, 384, 1024, 6, 2, 4096)
# The sizes of Qwen2.5-1.5B and of Qwen2.5-7B, the latter with tied embeddings.
DECODER_1_5B = create_config(28, 1536, 8960, 12, 2, 151_936)
DECODER_7B = create_config(28, 3584, 18_944, 28, 4, 152_064)


def create_mlp_task(widths):
    """Return the weights, `loss(weights, batch)` and `sample_batch(member_count, row_count)`."""
    rng = np.random.default_rng(0)
    layers = [
        (jnp.asarray(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5), jnp.zeros(shape[1]))
        for shape in itertools.pairwise(widths)
    ]

    def compute_loss(layers, batch):
        x, labels = batch
        for weight, bias in layers:
            logits = x @ weight + bias
            x = jax.nn.relu(logits)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def sample_batch(member_count, row_count):
        inputs = rng.standard_normal((member_count * row_count, widths[0]), np.float32)
        return inputs, rng.integers(widths[-1], size=len(inputs), dtype=np.int32)

    return layers, compute_loss, sample_batch


def compute_decoder_loss(config, weights, tokens):
    """The cross-entropy of each sequence's last token."""
    logits = llama.compute_logits(config, weights, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, -1]).mean()


def create_decoder_task(config, dtype=jnp.float32):
    """Like `create_mlp_task`. A member's rows are the tokens of one sequence."""
    rng = np.random.default_rng(0)
    compute_loss = functools.partial(compute_decoder_loss, config)

    def sample_batch(member_count, row_count):
        return rng.integers(
            config["vocab_size"], size=(member_count, row_count + 1), dtype=np.int32
        )

    return llama.create_random_weights(config, dtype), compute_loss, sample_batch


CPU_TASKS = {
    "MLP, 3M": functools.partial(create_mlp_task, [784, 1024, 1024, 1024, 10]),
    "MLP, 37M": functools.partial(create_mlp_task, [784, 4096, 4096, 4096, 10]),
    "Decoder, 8M": functools.partial(create_decoder_task, SMALL_DECODER),
}


def create_low_rank_published(member_count):
    return jaxevo.published(member_count, encoding=jaxevo.low_rank(1))


CPU_OPTIMIZERS = {"adaptive": jaxevo.adaptive, "published, low_rank(1)": create_low_rank_published}


def count_weights(weights):
    return sum(leaf.size for leaf in jax.tree.leaves(weights))


def read_device_peak_gigabytes():
    statistics = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"] / 1e9 if statistics else read_peak_gigabytes()


def measure_step(task, optimizer, row_count, repeats=3):
    """The seconds of `optimizer.step` with donation, of its first call, and of inference."""
    weights, loss, sample_batch = task

    def run_generation(carry):
        state, batch = carry
        return optimizer.step(state, loss, batch)[0], batch

    jax.block_until_ready(weights)
    start = time.perf_counter()
    state = optimizer.init(0, weights)
    batches = [sample_batch(1, row_count) for _ in range(state.pair_count or 1)]
    stacked = jaxevo.PerPair(jax.tree.map(lambda *arrays: np.stack(arrays), *batches))
    run_step = Scanned(run_generation, (state, stacked if state.pair_count else batches[0]), 1)
    del state
    run_step()
    first_seconds = time.perf_counter() - start

    all_rows = jax.device_put(sample_batch(run_step.state[0].candidate_count, row_count))
    jitted_loss = jax.jit(loss)

    def run_inference():
        jitted_loss(weights, all_rows).block_until_ready()

    run_inference.generations = 1
    seconds = measure_median_seconds({"inference": run_inference, "step": run_step}, repeats)
    return seconds | {"first step": first_seconds}


def measure_minimize(task, optimizer, row_count, generation_count):
    """The seconds that one more generation adds to a call of `minimize`, and its evaluations."""
    weights, loss, sample_batch = task
    batches = [sample_batch(1, row_count) for _ in range(64)]
    seconds = []
    for count in (2, 2, 2 + generation_count):  # The first call compiles.
        start = time.perf_counter()
        result = jaxevo.minimize(
            loss, weights, optimizer, key=0, batches=batches, generations=count
        )
        jax.block_until_ready(result.best)
        seconds.append(time.perf_counter() - start)
        evaluation_count = result.state.candidate_count
        del result  # It would add to the next call's peak memory.
    return (seconds[2] - seconds[1]) / generation_count, evaluation_count


def measure_cpu_run(create_task, create_optimizer, member_count, row_count):
    task, optimizer = create_task(), create_optimizer(member_count).replace(rescore=True)
    generation_count = int(np.clip(1e9 / (count_weights(task[0]) * row_count), 4, 40))
    minimize_seconds, evaluation_count = measure_minimize(
        task, optimizer, row_count, generation_count
    )
    peak_gigabytes = read_peak_gigabytes()
    seconds = measure_step(task, optimizer, row_count)
    return {
        "Rows a member": row_count,
        "Evaluations": evaluation_count,
        "Inference, ms": round(1e3 * seconds["inference"]),
        "step / inference": seconds["step"] / seconds["inference"],
        "minimize / inference": minimize_seconds / seconds["inference"],
        "Peak GB of minimize": peak_gigabytes,
    }


def cpu(tasks=CPU_TASKS, optimizers=CPU_OPTIMIZERS, member_count=64, row_counts=(48, 6)):
    """Each row has a process of its own. In `mirrored`, each pair has its own batch."""
    for optimizer, task, row_count in itertools.product(optimizers, tasks, row_counts):
        row = apart(measure_cpu_run, tasks[task], optimizers[optimizer], member_count, row_count)
        yield {"Model": task, "Optimizer": optimizer} | row


def decoder(config=DECODER_1_5B, member_count=256, token_count=256):
    task = create_decoder_task(config, jnp.bfloat16)
    seconds = measure_step(task, jaxevo.adaptive(member_count, rescore=True), token_count)
    yield {
        "Weights": f"{count_weights(task[0]):,}",
        "Members × tokens": f"{member_count} × {token_count}",
        "Inference, ms": round(1e3 * seconds["inference"]),
        "Generation, ms": round(1e3 * seconds["step"]),
        "Throughput": f"{seconds['inference'] / seconds['step']:.0%}",
        "First generation, s": seconds["first step"],
        "Peak GB": read_device_peak_gigabytes(),
    }


def seven_billion(config=DECODER_7B, member_count=64, generations=30, batch_shape=(4, 16)):
    """The loss on one fixed batch, of `batch_shape` sequences and tokens."""
    weights, loss, sample_batch = create_decoder_task(config, jnp.bfloat16)
    batch, jitted_loss = sample_batch(*batch_shape), jax.jit(loss)
    initial_loss = float(jitted_loss(weights, batch))
    optimizer = jaxevo.adaptive(member_count)
    result = jaxevo.minimize(
        loss, weights, optimizer, key=0, batches=[batch], generations=generations
    )
    yield {
        "Weights": f"{count_weights(weights):,}",
        "Evaluations": result.evaluations,
        "Start loss": f"{initial_loss:.3f}",
        "Final loss": f"{jitted_loss(result.best, batch):.3f}",
        "Seconds": round(result.seconds),
        "Peak GB": read_device_peak_gigabytes(),
    }


if __name__ == "__main__":
    tables = [cpu] if jax.default_backend() == "cpu" else [decoder, seven_billion]
    print_chosen_tables(__doc__, *tables)
