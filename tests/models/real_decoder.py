"""The texts on which a whole real decoder is checked in 16 bits, and the measurement of PyTorch's own error on them.

With torch and transformers installed, `python -m tests.models.real_decoder` rewrites `FIGURES`.
"""

import json
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIGURES = Path(__file__).parents[1] / "data" / "pytorch_16_bits.json"
DTYPES = ("float16", "bfloat16")
TEXTS = (
    "The lock keeper's cottage stood where the canal met the river, and for forty years nobody had painted its door. "
    "Each morning she walked the towpath with a long hook, pulling branches from the sluices before the first barge "
    "came down. In dry summers the upper pound ran so low that boats had to wait in pairs, sharing one lockful of "
    "water, and their crews traded tomatoes, gossip and spare rope. In winter the gates froze to their sills. She kept "
    "a ledger of every passage, with the name of the boat, its cargo and the weather, and when the company finally "
    "sent an inspector he found that it was the only complete record of the canal that anyone had made. He asked to "
    "borrow it, and she told him that he was welcome to copy it out at her kitchen table.",
    'def merge_spans(spans):\n    """Join the spans that overlap or touch."""\n    merged = []\n'
    "    for start, stop in sorted(spans):\n        if merged and start <= merged[-1][1]:\n"
    "            merged[-1][1] = max(merged[-1][1], stop)\n        else:\n            merged.append([start, stop])\n"
    "    return merged\n\n\nassert merge_spans([(1, 4), (9, 12), (3, 6)]) == [[1, 6], [9, 12]]\n",
    "<|im_start|>user\nA tank holds 240 litres and loses 15 litres an hour. When is it a quarter full?<|im_end|>\n"
    "<|im_start|>assistant\nA quarter of 240 litres is 60 litres, so the tank has to lose 180 litres. At 15 litres an "
    "hour that takes 12 hours.<|im_end|>\n<|im_start|>user\nAnd if a pump adds 5 litres an hour?<|im_end|>\n"
    "<|im_start|>assistant\nThen it loses only 10 litres an hour, and needs 18 hours.<|im_end|>\n",
)
PROMPTS = (70, 20, 35)  # the tokens of each text that are its prompt; the rest are decoded
_CHUNK = 40


def chunk(index, done):
    """The tokens that a step takes of a text. The first prompt's second chunk shares a step with two decodes."""
    return min(max(PROMPTS[index] - done, 1), _CHUNK)


def step_ends(index, length):
    """The places of a text at which its steps end, and so give logits."""
    done = 0
    while done < length:
        done += chunk(index, done)
        yield done - 1


def log_probabilities(logits):
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def mean_kl(wanted, found):
    """The mean Kullback-Leibler divergence from the rows of `wanted` to those of `found`; each is logits by text."""
    exact, rough = (log_probabilities(np.concatenate(logits)) for logits in (wanted, found))
    return float((np.exp(exact) * (exact - rough)).sum(1).mean())


def mean_loss(logits, sequences):
    """The mean negative log-probability of each next token."""
    pairs = zip(logits, sequences, strict=True)
    return -float(np.concatenate([log_probabilities(own)[range(len(ids) - 1), ids[1:]] for own, ids in pairs]).mean())


def at_step_ends(logits):
    """Those rows of each text's logits that cached steps give too."""
    return [own[list(step_ends(index, len(own)))] for index, own in enumerate(logits)]


def measure():
    """PyTorch's figures."""
    import torch
    import transformers

    def logits(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).to(device)
        with torch.no_grad():
            return [model(torch.tensor([ids], device=device)).logits[0].float().cpu().numpy() for ids in sequences]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sequences = transformers.AutoTokenizer.from_pretrained(MODEL)(list(TEXTS), add_special_tokens=False).input_ids
    wanted = logits("float32")
    figures = {
        "method": (
            f"{MODEL} in transformers {transformers.__version__} and torch {torch.__version__} on the {device}, one "
            "text at a time without a cache. A figure is the mean KL from float32, over every token (uncached) or "
            "over those at which the test's cached steps end (cached). Written by python -m tests.models.real_decoder."
        ),
        "lengths": list(map(len, sequences)),
        "float32_loss": mean_loss(wanted, sequences),
    }
    for dtype in DTYPES:
        found = logits(dtype)
        figures[dtype] = {
            "uncached": mean_kl(wanted, found),
            "cached": mean_kl(at_step_ends(wanted), at_step_ends(found)),
        }
    return figures


if __name__ == "__main__":
    FIGURES.write_text(json.dumps(measure(), indent=1) + "\n")
