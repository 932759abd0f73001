"""The examples' JAX models against the `transformers` implementations, in float32.

    python -m benchmarks.pretrained_reference [encoders decoder]

Needs torch and transformers, which the project does not depend on. They need an environment of
their own, as transformers requires tokenizers < 1, so both sides use its tokenizer. The reference
runs each text alone, which checks the JAX models' padding too.
"""

import functools

import jax
import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from benchmarks.timing import print_chosen_tables
from examples import language_model_reward, minilm_sentiment
from examples.pretrained import bert, hub, llama

ENCODERS = [minilm_sentiment.MODEL, "sentence-transformers/all-MiniLM-L12-v2"]
TEXTS = ["Why?", "Name a color.", "Say hello in French, please.", "Is a naïve café film worth $12?"]
TOKEN_COUNT = 12


@torch.no_grad()
def encoders():
    for name in ENCODERS:
        config, weights = hub.load_config(name), hub.load_weights(name)
        reference, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        inputs = [tokenizer(text, return_tensors="pt") for text in TEXTS]
        embed_sentences = jax.jit(functools.partial(bert.embed_sentences, config))
        actual = embed_sentences(weights, hub.encode_texts(tokenizer.backend_tokenizer, TEXTS))
        states = [reference(**each).last_hidden_state for each in inputs]
        expected = torch.nn.functional.normalize(torch.cat([x.mean(1) for x in states])).numpy()
        yield {"Model": name, "Max embedding difference": float(abs(actual - expected).max())}


@torch.no_grad()
def decoder():
    name = language_model_reward.MODEL
    config, weights = hub.load_config(name), hub.load_weights(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = language_model_reward.encode_prompts(tokenizer.backend_tokenizer, TEXTS)
    logits = jax.jit(functools.partial(llama.compute_logits, config))(weights, prompts)
    answers = jax.jit(lambda *args: llama.generate_tokens(config, *args, TOKEN_COUNT))(
        weights, prompts
    )
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text, actual_logits, answer in zip(TEXTS, logits, np.asarray(answers), strict=True):
        inputs = tokenizer(language_model_reward.CHAT_TEMPLATE.format(text), return_tensors="pt")
        expected_logits = reference(**inputs).logits[0, -1].numpy()
        output = reference.generate(**inputs, max_new_tokens=TOKEN_COUNT, do_sample=False)
        generated = output[0, inputs["input_ids"].shape[1] :].tolist()
        expected = [token for token in generated if token != config["eos_token_id"]]
        yield {
            "Prompt": text,
            "Max logit difference": float(abs(actual_logits - expected_logits).max()),
            "Greedy tokens": len(expected),
            "Equal": answer[answer >= 0].tolist() == expected,
        }


if __name__ == "__main__":
    print_chosen_tables(__doc__, encoders, decoder)
