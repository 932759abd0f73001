"""Tune a chat model to write without the letter e, from a reward on its generated text.

    python -m examples.language_model_reward

An answer earns a point for each letter in its distinct tokens that have no e, so neither an empty
nor a repetitive answer scores well. Decoding is greedy, and the reward has no gradient. Needs the
`pretrained` extra.
"""

import argparse
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import sem

import jaxevo
from examples.pretrained import hub, llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TEMPLATES = ["Describe a {} {}.", "Imagine a {} {}.", "What is a {} {}?", "Write about a {} {}."]
ADJECTIVES = "small large quiet busy strange famous dark beautiful cold modern lonely perfect"
NOUNS = (
    "city garden river house forest school market island kitchen library mountain village beach "
    "farm castle bridge train ship museum street lake hotel park road desert factory valley room "
    "planet harbor"
)
HELD_OUT_COUNT = 200


def create_prompts():
    """Return the training prompts and the held-out ones, which are disjoint."""
    combinations = itertools.product(TEMPLATES, ADJECTIVES.split(), NOUNS.split())
    prompts = [template.format(*words) for template, *words in combinations]
    np.random.default_rng(0).shuffle(prompts)
    return prompts[HELD_OUT_COUNT:], prompts[:HELD_OUT_COUNT]


def encode_prompts(tokenizer, prompts):
    return hub.encode_texts(tokenizer, list(map(CHAT_TEMPLATE.format, prompts)), pad_left=True)


def create_reward_table(model):
    """For each token its length, if it consists of letters other than e, and otherwise 0."""
    texts = (model.tokenizer.decode([token]).strip() for token in range(model.config["vocab_size"]))
    lengths = [len(text) if re.fullmatch("[a-df-zA-DF-Z]+", text) else 0 for text in texts]
    return jnp.array(lengths, jnp.float32)


def compute_rewards(reward_table, answers):
    """Each row's sum of `reward_table` over its distinct tokens."""
    is_repeat = jnp.tril(answers[:, :, None] == answers[:, None, :], -1).any(2)
    return reward_table[answers].sum(1, where=(answers >= 0) & ~is_repeat)


def main(arguments=None, optimizer=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a directory")
    parser.add_argument("--evaluations", type=int, default=2_048)
    parser.add_argument("--batch-size", type=int, default=1, help="prompts in one evaluation")
    parser.add_argument("--answer-tokens", type=int, default=10)
    options = parser.parse_args(arguments)

    model = hub.load_model(options.model)
    reward_table = create_reward_table(model)
    train_prompts, held_out_prompts = create_prompts()
    train, held_out = (
        encode_prompts(model.tokenizer, x) for x in (train_prompts, held_out_prompts)
    )
    generate_answers = jax.jit(
        functools.partial(llama.generate_tokens, model.config, token_count=options.answer_tokens)
    )

    def compute_mean_reward(weights, prompts):
        return compute_rewards(reward_table, generate_answers(weights, prompts)).mean()

    def report_rewards(name, weights):
        answers = np.asarray(generate_answers(weights, held_out))
        rewards = np.asarray(compute_rewards(reward_table, answers))
        print(f"{name}: mean held-out reward {rewards.mean():.2f}")
        for prompt, answer, reward in zip(held_out_prompts[:5], answers, rewards, strict=False):
            text = model.tokenizer.decode(answer[answer >= 0].tolist())
            print(f"{reward:5.0f}  {prompt:34} {text!r}", flush=True)
        return rewards

    before = report_rewards("before", model.weights)
    result = jaxevo.maximize(
        compute_mean_reward,
        model.weights,
        optimizer,
        key=0,
        batches=np.random.default_rng(0).choice(train, (options.evaluations, options.batch_size)),
        evaluations=options.evaluations,
    )
    differences = report_rewards("after", result.best) - before
    print(f"paired difference {differences.mean():+.2f}, standard error {sem(differences):.2f}")
    return differences


if __name__ == "__main__":
    main()
