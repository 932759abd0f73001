"""The pretrained-model examples and their benchmarks, on tiny random models in directories."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.flax import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxevo
from benchmarks import fine_tuning, large_models
from examples import language_model_reward, minilm_sentiment
from examples.minilm_sentiment import DataError, read_labelled_sentences
from examples.pretrained import bert, hub, llama
from jaxevo.operators import gaussian_mutation, truncation

WORDS = ["[UNK]", "a", "terrible", "great", "movie", "city", "park", "farm", "small", "dark"]
WIDTH = 8
DECODER = large_models.create_config(2, WIDTH, 12, 2, 1, len(WORDS)) | {"eos_token_id": 0}
ENCODER = {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
# It compiles several times faster than `adaptive`.
OPTIMIZER = jaxevo.genetic(8, mutation=gaussian_mutation(1.0), selection=truncation(), scale=0.1)

pytestmark = pytest.mark.usefixtures("lenient")


def save_model(directory, config, weights):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(directory / "tokenizer.json")
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights, directory / "model.safetensors")
    return str(directory)


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    """A model, and the three files of a dataset."""
    directory = tmp_path_factory.mktemp("encoder")
    for name in ("train", "dev", "test"):
        text = f"a dark city\t0\na small park farm\t1\n{'movie ' * 21}\t1\n"
        (directory / f"{name}.tsv").write_text(text)
    outputs = ["encoder.layer.0.attention.output", "encoder.layer.0.output"]
    dense = [f"{name}.dense" for name in [*outputs, "encoder.layer.0.intermediate"]]
    dense += [f"encoder.layer.0.attention.self.{name}" for name in ("query", "key", "value")]
    norms = [f"{name}.LayerNorm" for name in [*outputs, "embeddings"]]
    tables = [f"embeddings.{name}_embeddings" for name in ("word", "position", "token_type")]
    shapes = (
        {f"{name}.weight": (WIDTH, WIDTH) for name in dense}
        | {f"{name}.weight": (len(WORDS), WIDTH) for name in tables}
        | {f"{name}.weight": WIDTH for name in norms}
        | {f"{name}.bias": WIDTH for name in dense + norms}
    )
    rng = np.random.default_rng(0)
    weights = {name: jnp.asarray(rng.normal(0, 0.5, shape)) for name, shape in shapes.items()}
    return save_model(directory, ENCODER, weights)


@pytest.fixture(scope="module")
def decoder_directory(tmp_path_factory):
    weights = llama.create_random_weights(DECODER, jnp.bfloat16)
    return save_model(tmp_path_factory.mktemp("decoder"), DECODER, weights)


def test_padding_does_not_change_an_embedding(encoder_directory):
    config, weights, tokenizer = hub.load_model(encoder_directory)
    embed_sentences = jax.jit(functools.partial(bert.embed_sentences, config))
    tokens = hub.encode_texts(tokenizer, ["dark city", "a great movie"])
    np.testing.assert_array_equal(tokens, [[9, 5, -1], [1, 3, 4]])
    expected = embed_sentences(weights, tokens[:1, :2])
    np.testing.assert_allclose(embed_sentences(weights, tokens)[:1], expected, atol=1e-5)


def test_cached_generation_equals_recomputation_and_stops_at_the_end_token(decoder_directory):
    config, weights, _ = hub.load_model(decoder_directory)
    prompts = np.random.default_rng(0).integers(len(WORDS), size=(32, 3))
    prompts[::2, 0] = -1
    compute_logits = jax.jit(functools.partial(llama.compute_logits, config))
    tokens = np.pad(prompts, [(0, 0), (4, 0)], constant_values=-1)
    for _ in range(4):
        tokens = np.column_stack([tokens[:, 1:], np.argmax(compute_logits(weights, tokens), 1)])
    expected = tokens[:, -4:]
    assert (expected != expected[:, :1]).any()
    end_token = expected[0, 2]
    expected[np.maximum.accumulate(expected == end_token, axis=1)] = -1
    generate = functools.partial(llama.generate_tokens, config | {"eos_token_id": end_token})
    np.testing.assert_array_equal(
        jax.jit(generate, static_argnums=2)(weights, prompts, 4), expected
    )


@pytest.mark.parametrize(
    "text",
    [
        "café film\t1.0\ndull\t0",
        "\ufeffcafé film\t1\r\ndull\t0\r\n",
        "\nsentence\tlabel\ncafé film\t1\n\t\n\ndull\t0\n\n",
        '"café film"\t"1"\t\rdull \t 0\r',
    ],
)
def test_file_variants_give_the_same_sentences(tmp_path, text):
    (tmp_path / "data.tsv").write_bytes(text.encode())
    assert read_labelled_sentences(tmp_path / "data.tsv") == [("café film", 1), ("dull", 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"good,1\n", "line 1: expected a sentence, a tab"),
        (b"good\t2\n", "line 1: .* label 0 or 1"),
        (b"good\t1\n\nbad\tnegative\n", "line 3: .*negative"),
        (b"sentence\tlabel\n", "no labelled sentences"),
        ("good\t1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_invalid_file_is_rejected_with_its_cause(tmp_path, content, message):
    (tmp_path / "data.tsv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_labelled_sentences(tmp_path / "data.tsv")


def test_a_skipped_header_is_reported(tmp_path, capsys):
    (tmp_path / "data.tsv").write_text("good\tn/a\nbad\t0\n")
    assert read_labelled_sentences(tmp_path / "data.tsv") == [("bad", 0)]
    assert "n/a' as a header" in capsys.readouterr().err


def test_the_sentiment_example_lowers_the_loss(encoder_directory, capsys):
    files = [f"{encoder_directory}/{name}.tsv" for name in ("train", "test")]
    arguments = [*files, "--model", encoder_directory, "--evaluations", "400"]
    before, after = minilm_sentiment.main(arguments, OPTIMIZER)
    assert after["loss"] < before["loss"]
    assert "test: 2 sentences; 1 of more than 20 tokens are left out" in capsys.readouterr().out


def test_the_reward_counts_the_letters_of_distinct_tokens_without_e(decoder_directory):
    table = language_model_reward.create_reward_table(hub.load_model(decoder_directory))
    answers = np.array([[1, 8, 5], [5, 5, 5], [2, 0, 6], [-1, -1, -1]])
    rewards = jax.jit(language_model_reward.compute_rewards)(table, answers)
    np.testing.assert_array_equal(rewards, [len("asmallcity"), len("city"), len("park"), 0])


def test_held_out_prompts_are_not_trained_on():
    train, held_out = language_model_reward.create_prompts()
    assert len(set(held_out) - set(train)) == 200


def test_the_reward_example_raises_the_held_out_reward(decoder_directory, capsys):
    arguments = ["--model", decoder_directory, "--evaluations", "400", "--answer-tokens", "3"]
    assert language_model_reward.main(arguments, OPTIMIZER).mean() > 0
    assert "standard error" in capsys.readouterr().out


def test_open_es_lowers_the_loss_in_the_benchmark(encoder_directory):
    settings = "--methods open_es --evaluations 320 --sigmas 0.01 --learning-rates 0.01"
    [run] = fine_tuning.parse_runs(
        [encoder_directory, "--models", encoder_directory, *settings.split()]
    )
    row = fine_tuning.measure_run(*run)
    assert row["Final loss"] < row["Start loss"]
    assert row["Accuracy against time"].count(" at ") == fine_tuning.REPORT_COUNT


@pytest.mark.parametrize(
    ("config", "billions"), [(large_models.DECODER_1_5B, 1.5), (large_models.DECODER_7B, 7.1)]
)
def test_the_benchmark_decoders_have_their_stated_sizes(config, billions):
    shapes = jax.eval_shape(lambda: llama.create_random_weights(config))
    assert large_models.count_weights(shapes) / 1e9 == pytest.approx(billions, abs=0.05)
