"""Streams a short conversation, then answers several questions in one batch, on the GPU if there is one.

python examples/generate.py [MODEL]
"""

import argparse
import time

import warpnet as wn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = ["Why is the sky blue? Answer briefly.", "And why are sunsets red?"]
COUNTRIES = ["France", "Japan", "Italy", "Egypt"]


def converse(model):
    messages = []
    for turn in TURNS:
        print(f"\n> {turn}")
        messages.append({"role": "user", "content": turn})
        stream = model.stream(messages, max_new_tokens=40, temperature=0.7, seed=0)
        for piece in stream:
            print(piece, end="", flush=True)
        reply = stream.generation
        messages.append({"role": "assistant", "content": reply.text})
        print(f"\n({reply.reused_tokens} of {len(reply.prompt_ids)} prompt tokens were already in the cache)")


def complete(model):
    prompts = [f"The capital of {country} is" for country in COUNTRIES]
    start = time.perf_counter()
    replies = model.generate_batch(prompts, max_new_tokens=20, temperature=0, stop=[".", ","])
    seconds = time.perf_counter() - start
    print()
    for prompt, reply in zip(prompts, replies, strict=True):
        print(f"{prompt}{reply.text}.")
    print(f"({sum(len(reply.token_ids) for reply in replies)} tokens in {seconds:.2f} s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL, help=f"a hub name or a folder (default: {MODEL})")
    model = wn.load(parser.parse_args().model)
    print(f"{model.name} on {model.device}")
    converse(model)
    complete(model)
