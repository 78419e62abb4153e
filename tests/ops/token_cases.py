"""As `decoder_cases.py`, for the ops that work on a step's tokens and logits."""

from collections import Counter

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops import formulas
from tests.ops.decoder_cases import CACHED, FLAG, PACKING, SPANS, cases_of, one_of
from tests.ops.formulas import Expected, assert_matches
from tests.ops.inputs import Inputs, with_nan_rows
from tests.ops.steps import Step
from warpnet.core.ops import Accept, Feed, LogProbs, NgramDraft, Rewind, Sample
from warpnet.core.sampling import DRAW, MOST_TOP_LOGPROBS, SKIP, Bias, Sampling

_LEEWAY = -2e-5, 2e-5


def check_feed(device, dtype, spans, seed=0, **packing):
    """A third of the sequences have their tokens in the history already; in a step of decodes, all do."""
    label = f"feed {locals()}"
    make = Inputs(device, dtype, seed)
    step = Step(make, spans, **packing)
    ids, wanted = np.zeros(step.live + step.padding), np.zeros(step.live + step.padding)
    tokens = step.tokens.copy()
    for index, (rows, (cached, new)) in enumerate(zip(step.rows_of, spans, strict=True)):
        ids[rows] = wanted[rows] = tokens[step.places(index, cached)] = make.random.integers(50_257, size=new)
        if step.decoding or (index + seed) % 3 == 0:
            ids[rows], step.tokens[step.places(index, cached)] = -1, wanted[rows]
    history = step.history()
    result = Feed(history, len(ids), None if step.decoding else make.tensor(ids, "int32")).run()
    assert_matches(result, Expected(wanted), "int32", label)
    assert_array_equal(history.tokens.numpy(), tokens, label)


def run_sample(device, logits, settings, cached=None, seed=0, targets=None, masks=None, queries=1, **packing):
    """Each row's token, and the ids that it had seen. `settings` are those of `Sampling`, one for each sequence.

    A sequence has `queries` rows of `logits`. With `targets`, which need that to be 1, the step is a mixed one.
    """
    make, vocab, count = Inputs(device, "float32", seed), logits.shape[1], len(settings)
    if targets:
        packing["padding"] = packing.get("padding") or 1
    step = Step(make, [(length, queries) for length in cached or [0] * count], **packing)
    step.samplings = [Sampling(**setting) for setting in settings]
    for index, row in enumerate(logits[::queries]):
        pool = [vocab - 1, *np.argsort(-row)[:6:2], *make.random.integers(vocab, size=30)]
        step.tokens[step.places(index)] = make.random.choice(pool, sum(step.spans[index]))
    history, padded = step.history(), with_nan_rows(logits, (step.count - count) * queries)
    if masks is not None:
        words = np.packbits(np.pad(masks, ((0, step.count - count), (0, -vocab % 32))), axis=1, bitorder="little")
        masks = make.tensor(words.view(np.int32), "int32")
    tensor = make.tensor(padded)
    result = Sample(tensor, history, step.parameters(), step.outputs(targets), step.biases(), masks).run()
    assert (result.shape, result.dtype) == ((len(padded),), "int32")

    tokens, lengths = result.numpy(), [first + 1 + row for first, _ in step.spans for row in range(queries)]
    seen = [step.tokens[step.places(row // queries, 0, length)].tolist() for row, length in enumerate(lengths)]
    assert not tokens[len(logits) :].any()
    for row, (length, target) in enumerate(zip(lengths, targets or [DRAW] * len(logits), strict=True)):
        if target == DRAW:
            step.tokens[step.places(row // queries, length, length + 1)] = max(tokens[row], 0)
        elif tokens[row] != -1:
            assert tokens[row] == max(target, 0)
    assert_array_equal(history.tokens.numpy(), step.tokens)
    assert_array_equal(tensor.numpy(), padded.astype(np.float32))
    return tokens[: len(logits)], seen


def check_sample(device, dtype, vocab, rows, deviation=3.0, mean=0.0, tied=False, queries=1, seed=0, **packing):
    """`rows` holds each sequence's cached length and settings, or None for one that draws nothing.

    A setting `biases` is a count of random ones. Logits are multiples of 2^-10, or of 1/2 if `tied`, so that float32
    keeps their order and their ties.
    """
    label = f"sample {locals()}"
    random, grid, targets = np.random.default_rng(seed), 2 if tied else 1024, None
    if packing.get("padding") or any(setting is None for _, setting in rows):
        others = SKIP, int(random.integers(vocab))
        queries, targets = 1, [others[index % 2] if own is None else DRAW for index, (_, own) in enumerate(rows)]
    logits = (random.normal(mean, deviation, (len(rows) * queries, vocab)) * grid).round() / grid
    cached, settings = [length for length, _ in rows], [dict(setting or {}) for _, setting in rows]
    for length, setting in zip(cached, settings, strict=True):
        biased = random.choice(vocab, min(setting.get("biases", 0), vocab), replace=False).tolist()
        draws = ((float(random.integers(-20, 20)), length + int(random.choice([1, 2, 99]))) for _ in biased)
        setting["biases"] = tuple(Bias(token, *drawn) for token, drawn in zip(biased, draws, strict=True))
    masks = None
    if any(setting.get("masked") for setting in settings):
        masks = random.random((len(rows), vocab)) < random.choice([0, 0.01, 0.7])
        masks[:, random.integers(vocab)] = True
    tokens, seen = run_sample(device, logits, settings, cached, seed, targets, masks, queries, **packing)
    for row, token in enumerate(tokens):
        if targets and targets[row] != DRAW:
            continue
        setting = Sampling(**settings[row // queries])
        x = _adjusted(logits[row], setting, seen[row], masks[row // queries] if setting.masked else None)
        filters, draw = (
            (setting.temperature, setting.top_k, setting.top_p, setting.min_p),
            (setting.seed, len(seen[row])),
        )
        # A sum of float32 probabilities may put a token that is on a threshold on either side of it.
        surely, possibly = (formulas.sampling_scores(x, [], *filters, leeway=leeway) for leeway in _LEEWAY)
        assert 0 <= token < vocab and possibly[token] > -np.inf, f"{label}: row {row} gave the excluded {token}"
        rivals = np.flatnonzero(surely > -20)  # the noise spans less than this
        scores = surely[rivals] + formulas.gumbel_noise(*draw, rivals)
        found = possibly[token] + formulas.gumbel_noise(*draw, [token])[0]
        assert found > scores.max() - 1e-3, f"{label}: row {row} gave {token}, not {rivals[scores.argmax()]}"


def _adjusted(logits, setting, seen, mask):
    """In float32, since which logits tie depends on the rounding here."""
    x, penalty = logits.astype(np.float32), np.float32(setting.penalty)
    for token, value, until in setting.biases:
        x[token] += value if len(seen) < until else 0
    for token in set(seen):
        x[token] = x[token] / penalty if x[token] > 0 else x[token] * penalty
    for token, count in Counter(seen[setting.reply_start :]).items():
        x[token] -= setting.presence_penalty + setting.frequency_penalty * count
    return x if mask is None else np.where(mask, x, -np.inf)


def check_log_probs(device, dtype, vocab, counts, deviation=3.0, mean=0.0, tied=False, seed=0, **packing):
    """`counts` has each sequence's `top_logprobs`. The last one's token is -1 for an odd seed."""
    label = f"logprobs {locals()}"
    make, grid = Inputs(device, "float32", seed), 2 if tied else 1024
    step = Step(make, [(index, 1) for index in range(len(counts))], **packing)
    step.samplings = [Sampling(top_logprobs=count) for count in counts]
    logits = (make.random.normal(mean, deviation, (len(counts), vocab)) * grid).round() / grid
    logits[0, 5::1024] = logits[0].max() + 1  # the best all lie in one thread's share
    tokens = make.random.integers(vocab, size=step.count)
    tokens[len(counts) - 1] = -1 if seed % 2 else tokens[0]
    tensors = make.tensor(with_nan_rows(logits, step.count - len(counts))), make.tensor(tokens, "int32")
    found = LogProbs(*tensors, step.table(), step.parameters(), step.outputs()).run_all()

    chosen, ids, values = np.zeros(step.count), *np.zeros((2, step.count, MOST_TOP_LOGPROBS))
    for index, (row, count) in enumerate(zip(logits, counts, strict=True)):
        if count is not None and tokens[index] >= 0:
            logs, best = row - np.logaddexp.reduce(row), np.argsort(-row, kind="stable")[:count]
            chosen[index], ids[index, : len(best)], values[index, : len(best)] = logs[tokens[index]], best, logs[best]
    assert_array_equal(found[1].numpy(), ids, label)
    # The sum has a relative error of a few float32 roundings, which is the absolute error of its logarithm.
    assert_allclose(found[0].numpy(), chosen, 2**-22, 4e-6, err_msg=label)
    assert_allclose(found[2].numpy(), values, 2**-22, 4e-6, err_msg=label)


def check_ngram_draft(device, dtype, lengths, count, alphabet, spare=0, order="shuffled", seed=0):
    label = f"ngram draft {locals()}"
    make = Inputs(device, dtype, seed)
    step = Step(make, [(length - 1, 1) for length in lengths], spare, order=order)
    for index, length in enumerate(lengths):
        step.tokens[step.places(index)] = make.random.integers(alphabet, size=length)
    history = step.history()
    assert NgramDraft(history, count).run_all() == []
    for index, length in enumerate(lengths):
        ids, guesses = step.tokens[step.places(index)].tolist(), [0] * count
        matches = [(n, end) for n in range(2, 9) for end in range(n, length) if ids[end - n : end] == ids[-n:]]
        if matches:
            guesses = (ids[max(matches)[1] :] * count)[:count]
        step.tokens[step.places(index, length, length + count)] = guesses
    assert_array_equal(history.tokens.numpy(), step.tokens, label)


def check_accept_and_rewind(device, dtype, count, drafts, next_drafts, chunk_rows=0, seed=0):
    """What one step rejects comes off the next one's lengths. That has `chunk_rows` more rows, or else drafts."""
    label = f"accept and rewind {locals()}"
    make = Inputs(device, dtype, seed)
    random, ints = make.random, lambda values: make.tensor(values, "int32")
    ids, agreed = random.integers(1000, size=(count, 1 + drafts)), random.integers(drafts + 1, size=count)
    sampled = np.roll(ids, -1, axis=1)
    sampled[np.arange(count), agreed] = -1  # those after it agree again, which must not count
    rejected = ints(np.full(count + 2, 99))
    accepted = Accept(ints(ids), ints(sampled), rejected).run().numpy()
    assert_array_equal(accepted, agreed, label)
    assert_array_equal(rejected.numpy(), [*(drafts - accepted), 99, 99], label)

    next_drafts, last = 0 if chunk_rows else next_drafts, 60
    lengths, previous = [*random.integers(9, 64, size=count), 0], [*random.integers(-1, count, size=count), 0]
    positions = [*(length + 1 for length in lengths[:-1]), *range(1 + chunk_rows)]
    found = Rewind(
        ints(lengths), ints(positions), ints(previous), rejected, last, next_drafts, 1 + next_drafts
    ).run_all()
    lost = [0 if index < 0 else drafts - accepted[index] for index in previous[:-1]]
    wanted = [length - less + next_drafts for length, less in zip(lengths, lost, strict=False)]
    assert_array_equal(found[0].numpy(), [*wanted, 0], label)
    rows = [min(length + 1 - behind, last) for length in wanted for behind in range(next_drafts, -1, -1)]
    others = np.minimum(positions[count:], last) if chunk_rows else [0] * (1 + next_drafts)
    assert_array_equal(found[1].numpy(), [*rows, *others], label)


_FILTERS = {
    "temperature": one_of(1.0, 0.0, 0.7, 0.01, 5.0),
    "top_k": one_of(0, 0, 1, 2, 50, 1500, 2**31 - 1),
    "top_p": one_of(1.0, 1.0, 0.9, 0.5, 0.999, 1e-6),
    "min_p": one_of(0.0, 0.0, 0.05, 0.5, 1.0),
    "penalty": one_of(1.0, 1.0, 1.25, 4.0, 0.5),
    "seed": st.integers(0, 2**64 - 1),
}
_ADJUSTMENTS = {
    "presence_penalty": one_of(0.0, 1.5, -2.0),
    "frequency_penalty": one_of(0.0, 0.25, -0.5),
    "reply_start": one_of(0, 1, 63, 190),
    "biases": one_of(0, 1, 30, 700),
    "masked": FLAG,
}
_SETTINGS = st.fixed_dictionaries(_FILTERS) | st.fixed_dictionaries(_FILTERS | _ADJUSTMENTS)
_LOGITS = {
    "vocab": one_of(1000, 50_257, 1, 2, 33, 4096, 151_936),
    "deviation": one_of(3.0, 0.1, 20.0),
    "mean": one_of(0.0, -100.0, 20.0),
    "tied": FLAG,
}

FEED = cases_of(spans=SPANS, **PACKING)
SAMPLE = cases_of(
    rows=st.lists(st.tuples(CACHED | one_of(3000), _SETTINGS | _SETTINGS | st.none()), min_size=1, max_size=4),
    queries=one_of(1, 1, 3),
    **_LOGITS,
    **PACKING,
)
LOG_PROBS = cases_of(counts=st.lists(one_of(5, 0, 1, 20, None), min_size=1, max_size=4), **_LOGITS, **PACKING)
NGRAM_DRAFT = cases_of(
    lengths=st.lists(one_of(1, 2, 3, 9, 60, 64, 200, 2500), min_size=1, max_size=4),
    count=st.integers(1, 7),
    alphabet=one_of(1, 2, 3, 12, 50_000),
    spare=PACKING["spare"],
    order=PACKING["order"],
)
ACCEPT_AND_REWIND = cases_of(
    count=one_of(1, 3, 300),
    drafts=st.integers(1, 7),
    next_drafts=one_of(0, 2, 7),
    chunk_rows=one_of(0, 0, 500),
)
