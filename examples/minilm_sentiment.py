"""Fine-tune all weights of MiniLM to classify sentences, with forward passes alone.

    python -m examples.minilm_sentiment train.tsv test.tsv

Each line of a file is a sentence, a tab, and the label 0 or 1. The predicted label is the index of
the phrase whose embedding is nearer to the sentence's. Needs the `pretrained` extra.
"""

import argparse
import csv
import functools
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxevo
from examples.pretrained import bert, hub

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PHRASES = ("a terrible movie", "a great movie")
MAX_TOKENS = 20
BATCH_SIZE = 8
LOGIT_SCALE = 20  # from cosine similarity to logit


class DataError(ValueError):
    """An input file that cannot be used."""


def read_labelled_sentences(path):
    """Return (sentence, label) pairs. Blank lines and a header are skipped."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path} cannot be read as UTF-8 text: {error}") from error
    numbered_lines = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    pairs = []
    for number, line in numbered_lines:
        match [cell.strip() for cell in next(csv.reader([line.strip()], csv.excel_tab))]:
            case [sentence, "0" | "1" | "0.0" | "1.0" as label]:
                pairs.append((sentence, int(float(label))))
            case [_, column_name] if column_name[:1].isalpha() and number == numbered_lines[0][0]:
                print(f"{path}: skipped {line!r} as a header", file=sys.stderr)
            case _:
                raise DataError(
                    f"{path}, line {number}: expected a sentence, a tab and the label 0 or 1, "
                    f"but got {line!r}."
                )
    if not pairs:
        raise DataError(f"{path} has no labelled sentences.")
    return pairs


def load_dataset(paths, tokenizer, max_tokens=MAX_TOKENS):
    """Return (tokens, labels) for the sentences of at most `max_tokens`, and the others' count."""
    pairs = [pair for path in paths for pair in read_labelled_sentences(path)]
    kept = [pair for pair in pairs if len(tokenizer.encode(pair[0])) <= max_tokens]
    if not kept:
        names = ", ".join(map(str, paths))
        raise DataError(f"All sentences in {names} exceed --max-tokens={max_tokens}.")
    sentences, labels = zip(*kept, strict=True)
    dataset = hub.encode_texts(tokenizer, sentences), np.array(labels, np.int32)
    return dataset, len(pairs) - len(kept)


def sample_batches(dataset, batch_count, seed=0):
    tokens, labels = dataset
    indices = np.random.default_rng(seed).integers(len(labels), size=(batch_count, BATCH_SIZE))
    return list(zip(tokens[indices], labels[indices], strict=True))


def create_metrics(model, phrases):
    """Return `compute_loss(weights, batch)` and `evaluate_model(weights, dataset)`."""
    embed_sentences = functools.partial(bert.embed_sentences, model.config)
    classes = jax.jit(embed_sentences)(model.weights, hub.encode_texts(model.tokenizer, phrases))

    def compute_metrics(weights, batch):
        tokens, labels = batch
        logits = LOGIT_SCALE * embed_sentences(weights, tokens) @ classes.T
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return {"loss": loss.mean(), "accuracy": (logits.argmax(1) == labels).mean()}

    def compute_loss(weights, batch):
        return compute_metrics(weights, batch)["loss"]

    @jax.jit
    def evaluate_model(weights, dataset):
        """The mean loss and accuracy. 64 sentences at a time bound the activations' memory."""
        rows = jax.tree.map(lambda x: x[:, None], dataset)
        metrics = jax.lax.map(functools.partial(compute_metrics, weights), rows, batch_size=64)
        return {name: values.mean() for name, values in metrics.items()}

    return compute_loss, evaluate_model


def main(arguments=None, optimizer=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("train_file")
    parser.add_argument("test_files", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a directory")
    parser.add_argument("--phrases", nargs=2, default=PHRASES, help="for the labels 0 and 1")
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS)
    parser.add_argument("--evaluations", type=int, default=3_200)
    options = parser.parse_args(arguments)

    model = hub.load_model(options.model)
    datasets = {}
    for name, paths in {"train": [options.train_file], "test": options.test_files}.items():
        datasets[name], excluded_count = load_dataset(paths, model.tokenizer, options.max_tokens)
        print(
            f"{name}: {len(datasets[name][1]):,} sentences; {excluded_count:,} of more than "
            f"{options.max_tokens} tokens are left out"
        )
    compute_loss, evaluate_model = create_metrics(model, options.phrases)

    def report_metrics(name, weights):
        metrics = evaluate_model(weights, datasets["test"])
        print(f"{name:6} test accuracy {metrics['accuracy']:.1%}, loss {metrics['loss']:.3f}")
        return metrics

    before = report_metrics("before", model.weights)
    result = jaxevo.minimize(
        compute_loss,
        model.weights,
        optimizer,
        key=0,
        batches=sample_batches(datasets["train"], options.evaluations),
        evaluations=options.evaluations,
    )
    return before, report_metrics("after", result.best)


if __name__ == "__main__":
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
