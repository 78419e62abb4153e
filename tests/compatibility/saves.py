"""The saved models that are kept: each kind of format 1, for a Llama and for a GPT-2, which has a head correction."""

from itertools import product

SAVES = [f"{source}-{form}" for source, form in product(("llama", "gpt2"), ("int8", "int4"))]
PROMPT = [5, 34, 27, 3, 35, 27, 19, 35, 30, 1, 20, 9]
