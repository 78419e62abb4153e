"""Checks of the speech ops against their formulas, and the shapes to try."""

import numpy as np
from hypothesis import strategies as st

from tests.ops.inputs import KERNEL_LAYOUTS, Inputs, with_nan_rows
from tests.ops.steps import Step
from tests.speech import formulas
from warpnet.core.ops.cross_attention import CrossAttention, EncodedKV, StoreEncoded
from warpnet.core.ops.speech import ALWAYS, AT_START, FORBIDDEN, LogMel, Marks, TranscriptRules
from warpnet.core.sampling import Sampling

# Half a unit in the last place of a result below 4, and float32's own error over a few thousand terms.
TOLERANCES = {"float32": 2e-5, "float16": 1e-3 + 2e-5, "bfloat16": 8e-3 + 2e-5}


def check_log_mel(device, dtype, clips, length, mels, loudness=1.0, seed=0):
    """A tone lies 50 dB above noise, and the clip ends in silence, which meets the floor."""
    make = Inputs(device, "float32", seed)
    tone = np.sin(np.arange(length) * make.random.uniform(0.1, 3, (clips, 1)))
    samples = ((make.normal(clips, length, deviation=3e-3) + tone) * loudness).astype(np.float32)
    samples[0, 2 * length // 3 :] = 0
    filters = np.abs(make.normal(201, mels)) * (np.abs(np.arange(201)[:, None] - np.linspace(0, 200, mels)) < 4)
    frames = [length // 160] * (clips - 1) + [length // 160 - seed % 3 * length // 400]
    found = LogMel(make.tensor(samples), make.tensor(frames, "int32"), make.tensor(filters), dtype).run()
    # In float32 the tone's rounding errors leak into the bands of the noise, at a thousandth of their size.
    tolerance = TOLERANCES[dtype] + 3e-4
    expected = formulas.log_mel(samples.astype(np.float64), filters)
    expected[-1, frames[-1] :] = 0
    np.testing.assert_allclose(found.numpy().astype(np.float64), expected, rtol=0, atol=tolerance)


def check_cross_attention(device, dtype, spans, heads, keys, size, spare=0, padding=0, layout="plain", seed=0):
    """Stores each input's keys and values, and attends to them. All else in the pool is NaN, and stays so."""
    make = Inputs(device, dtype, seed, layout)
    step, inputs = Step(make, spans, spare, padding), min(len(spans), 3)
    pool, slots = make.tensor(np.full((4, 2, 2, heads, keys, size), np.nan)), make.random.permutation(4)[:inputs]
    kv = make.normal(inputs, keys, 2, heads, size).clip(-3.5, 3.5)
    StoreEncoded(make.tensor(kv.reshape(inputs * keys, -1)), pool, make.tensor(slots, "int32"), 1).run_all()
    expected = np.full(pool.shape, np.nan)
    expected[slots, 1] = kv.transpose(0, 2, 3, 1, 4)
    np.testing.assert_array_equal(pool.numpy().astype(np.float64), expected)

    own = np.pad(make.random.choice(slots, len(spans)), (0, spare))
    queries = make.normal(step.live, heads, size, deviation=2)
    rows = make.tensor(with_nan_rows(queries.reshape(step.live, -1), step.padding))
    found = CrossAttention(rows, EncodedKV(pool, make.tensor(own, "int32"), step.table()), 1).run().numpy()
    for slot, span in zip(own, step.rows_of, strict=False):
        wanted = [formulas.cross_attention(query, *expected[slot, 1]).ravel() for query in queries[span]]
        np.testing.assert_allclose(found[span].astype(np.float64), wanted, rtol=0, atol=TOLERANCES[dtype])


def check_transcript_rules(device, _, replies, vocab, mixed=False, spare=0, seed=0):
    """A reply is spelled with T for a timestamp and w for a word; a leading "-" asks for no timestamps.

    "?" is a row within the prompt.
    """
    make = Inputs(device, "float32", seed)
    random, marks = make.random, Marks(vocab - 120, vocab - 101, vocab - 90)
    always, at_start = random.choice(marks.end, 5), [3, marks.end]
    prompts, tokens = [], []
    for reply in replies:
        prompts.append([marks.end + 1] * random.integers(70) + [marks.no_timestamps - (reply[:1] != "-")])
        times = iter(np.sort(random.integers(marks.no_timestamps + 1, vocab, len(reply))).tolist())
        tokens.append([next(times) if kind == "T" else int(random.integers(marks.end)) for kind in reply.strip("-?")])
    lengths = [len(prompt) + len(reply) for prompt, reply in zip(prompts, tokens, strict=True)]
    step = Step(make, [(0, n) if mixed else (n - 1, 1) for n in lengths], spare, padding=int(mixed))
    step.samplings = [
        Sampling(reply_start=len(prompt) + (reply == "?")) for prompt, reply in zip(prompts, replies, strict=True)
    ]
    for index, (prompt, reply) in enumerate(zip(prompts, tokens, strict=True)):
        step.tokens[step.places(index)] = prompt + reply
    logits = make.normal(len(replies), vocab)
    logits[:, marks.no_timestamps + 1 :] -= random.integers(4, size=(len(replies), 1))  # so that either side may win
    logits, suppressed = logits.astype(np.float32), np.zeros(vocab, np.uint8)
    suppressed[always] |= ALWAYS
    suppressed[at_start] |= AT_START
    rows = make.tensor(with_nan_rows(logits, spare))
    table = rows._backend.upload(suppressed)
    found = TranscriptRules(rows, step.history(), step.parameters(), step.outputs(), table, marks).run().numpy()
    for index, reply in enumerate(replies):
        row = logits[index]
        allowed = formulas.allowed_tokens(row.astype(float), prompts[index], tokens[index], always, at_start, marks)
        np.testing.assert_array_equal(found[index], np.where(allowed | (reply == "?"), row, FORBIDDEN), err_msg=reply)


def _arguments(**strategies):
    return st.fixed_dictionaries(strategies | {"seed": st.integers(0, 99)})


REPLIES = ["?", "-", "-w", "-wT", "", "T", "Tw", "Tww", "TwT", "TwTT", "TwTTw", "TwTTwwT", "T" + "w" * 140 + "T"]
CHECKS = {
    "log_mel": (
        check_log_mel,
        _arguments(
            clips=st.integers(1, 3),
            length=st.sampled_from([400, 479, 2560, 2720, 8000]),
            mels=st.sampled_from([1, 7, 80, 128, 300]),
            loudness=st.sampled_from([0, 1e-3, 1, 300]),
        ),
    ),
    "cross_attention": (
        check_cross_attention,
        _arguments(
            spans=st.lists(st.tuples(st.integers(0, 70), st.sampled_from([1, 1, 4, 20])), min_size=1, max_size=5),
            heads=st.sampled_from([1, 3, 6]),
            keys=st.sampled_from([1, 5, 97, 385]),
            size=st.sampled_from([1, 4, 12, 24, 64, 128]),
            spare=st.integers(0, 2),
            padding=st.sampled_from([0, 3]),
            layout=st.sampled_from(KERNEL_LAYOUTS),
        ),
    ),
    "transcript_rules": (
        check_transcript_rules,
        _arguments(
            replies=st.lists(st.sampled_from(REPLIES), min_size=1, max_size=12),
            vocab=st.sampled_from([130, 1025, 16385, 51866]),
            mixed=st.booleans(),
            spare=st.integers(0, 2),
        ),
    ),
}


def small_shapes(_, dtype):
    """Ragged cases for compute-sanitizer."""
    check_log_mel("cuda", dtype, 2, 2801, 7)
    for size in (13, 24):
        check_cross_attention("cuda", dtype, [(3, 1), (0, 4)], 3, 401, size, spare=1, padding=2)
    check_transcript_rules("cuda", dtype, REPLIES, 1100, spare=1)
