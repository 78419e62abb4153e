"""What the kernels of csrc/tokens do, in NumPy and from their params alone."""

import numpy as np

from warpnet.backends.numpy.sampling import adjust, choose
from warpnet.backends.numpy.speculation import continuation
from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.sampling import BIAS, DRAW, MOST_TOP_LOGPROBS, PARAMETER_COLUMNS, PARAMETERS, SKIP, records


def _ints(p, address, count, log=None):
    return p.view(address, (count,), "int32", log=log)


def _token(p, sequence, place, log=None):
    """The history's word for one place. Kernels read and write different places of it, so reads are not logged."""
    page = p.page(sequence, place, log)
    return p.tokens + 4 * (page * PAGE_TOKENS + place % PAGE_TOKENS)


def _history(p, sequence, length):
    pages = [_ints(p, _token(p, sequence, start), PAGE_TOKENS, []) for start in range(0, length, PAGE_TOKENS)]
    return np.concatenate([np.empty(0, np.int32), *pages])[:length]


def feed(p):
    ids, out = _ints(p, p.ids, p.rows) if p.ids else np.full(p.rows, -1), np.zeros(p.rows, np.int32)
    for row, sequence, place in p.places(p.reads):
        address = _token(p, sequence, place)
        out[row] = ids[row] if ids[row] >= 0 else _ints(p, address, 1)[0]
        if ids[row] >= 0:
            p.write(address, out[row : row + 1], "int32")
    p.write(p.out, out, "int32")


def _logit_rows(p, log):
    """Each live row of the logits, with its sequence, the tokens that it follows, its target and its parameters."""
    places = {row: (sequence, place + 1) for row, sequence, place in p.places(log)}
    rows = _ints(p, p.output_rows, p.rows, log) if p.output_rows else range(p.rows)
    targets = _ints(p, p.targets, p.rows, log) if p.targets else [DRAW] * p.rows
    parameters = records(p.view(p.parameters, (p.count, PARAMETER_COLUMNS), "int32", log=log), PARAMETERS)
    for index, (row, target) in enumerate(zip(rows, targets, strict=True)):
        if target != SKIP and row in places:
            yield index, *places[row], target, parameters[places[row][0]]


def sample(p):
    """The scan leaves whole rows for the pick, in place of their peaks."""
    out, scans = np.zeros(p.rows, np.int32), p.name == "sample_scan"
    p.view(p.peaks, (p.rows, -(-p.vocab // 128), 2), "int32", log=p.writes if scans else None)
    for index, sequence, length, target, settings in _logit_rows(p, p.constant_reads):
        adjusted = p.adjusted + 4 * index * p.vocab
        logits = p.view(p.logits + 4 * index * p.vocab if scans else adjusted, (p.vocab,), "float32")
        if scans:
            finite = np.isfinite(logits).all()
            logits = _adjusted(p, logits, sequence, length, settings) if finite and target == DRAW else logits
            p.write(adjusted, logits if finite else logits * np.nan, "float32")
        else:
            out[index] = (
                -1 if np.isnan(logits).any() else choose(logits, settings, length) if target == DRAW else target
            )
            if target == DRAW:
                p.write(_token(p, sequence, length, p.constant_reads), out[index : index + 1].clip(0), "int32")
    if not scans:
        p.write(p.out, out, "int32")


def _adjusted(p, logits, sequence, length, settings):
    biases, mask, words = None, None, -(-p.vocab // 32)
    if p.biases:
        start, stop = _ints(p, p.bias_starts + 4 * sequence, 2).tolist()
        biases = records(p.view(p.biases + BIAS.itemsize * start, (stop - start, 3), "int32"), BIAS)
    if p.masks and settings["masked"]:
        mask = _ints(p, p.masks + 4 * words * sequence, words)
    seen = _history(p, sequence, length if p.biases or settings["penalty"] != 1 else 0)
    return adjust(logits, settings, length, seen, biases, mask)


def log(p):
    chosen, ids, values = np.zeros(p.rows), *np.zeros((2, p.rows, MOST_TOP_LOGPROBS))
    tokens = _ints(p, p.tokens, p.rows)
    for index, *_, settings in _logit_rows(p, p.reads):
        if settings["top_logprobs"] >= 0 and tokens[index] >= 0:
            row = p.read(p.logits + 4 * index * p.vocab, p.vocab, dtype="float32")
            logs, best = row - np.logaddexp.reduce(row), np.argsort(-row, kind="stable")[: settings["top_logprobs"]]
            chosen[index], ids[index, : len(best)], values[index, : len(best)] = logs[tokens[index]], best, logs[best]
    p.write(p.chosen, chosen, "float32")
    p.write(p.top_ids, ids, "int32")
    p.write(p.top_values, values, "float32")


def rewind(p):
    lengths, positions = _ints(p, p.lengths, p.count).copy(), _ints(p, p.positions, p.rows).copy()
    for index, previous in enumerate(_ints(p, p.previous, p.count).tolist()):
        if lengths[index]:
            change = p.drafts - (_ints(p, p.rejected + 4 * previous, 1)[0] if previous >= 0 else 0)
            lengths[index] += change
            positions[index : index + 1] += change
    p.write(p.new_lengths, lengths, "int32")
    p.write(p.new_positions, (positions[:, None] + np.arange(1 - p.queries, 1)).clip(0, p.last_position), "int32")


def ngram(p):
    for _, sequence, place in p.places(p.reads):
        for ahead, guess in enumerate(continuation(_history(p, sequence, place + 1), p.rows), place + 1):
            p.write(_token(p, sequence, ahead), np.array([guess]), "int32")


def accept(p):
    ids, sampled = (p.view(address, (p.count, p.queries), "int32") for address in (p.ids, p.sampled))
    accepted = (ids[:, 1:] == sampled[:, :-1]).cumprod(1).sum(1)
    p.write(p.out, accepted, "int32")
    p.write(p.rejected, p.queries - 1 - accepted, "int32")


KERNELS = {function.__name__: function for function in (feed, sample, log, rewind, ngram, accept)}
