"""Every decoder op agrees with its float64 formula."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import decoder_cases as cases
from tests.ops import token_cases as tokens
from warpnet.core.dtypes import FLOATS

# For each op: its check, and the strategy of that check.
CHECKS = {
    "project": (cases.check_project, cases.PROJECT),
    "float32_embed": (cases.check_float32_embed, cases.FLOAT32_EMBED),
    "rotation": (cases.check_rotation, cases.ROTATION),
    "gather": (cases.check_gather, cases.GATHER),
    "post_norm": (cases.check_post_norm, cases.POST_NORM),
    "cached_attention": (cases.check_cached_attention, cases.CACHED_ATTENTION),
}
TOKEN_CHECKS = {
    "feed": (tokens.check_feed, tokens.FEED),
    "sample": (tokens.check_sample, tokens.SAMPLE),
    "log_probs": (tokens.check_log_probs, tokens.LOG_PROBS),
    "ngram_draft": (tokens.check_ngram_draft, tokens.NGRAM_DRAFT),
    "accept_and_rewind": (tokens.check_accept_and_rewind, tokens.ACCEPT_AND_REWIND),
}
_TYPED = [*((op, dtype) for op in CHECKS for dtype in FLOATS), *((op, "float32") for op in TOKEN_CHECKS)]
CHECKS |= TOKEN_CHECKS


@pytest.mark.parametrize(("op", "dtype"), _TYPED)
@settings(max_examples=2 * settings.default.max_examples, report_multiple_bugs=False)
@given(data=st.data())
def test_op_matches_its_formula(device, op, dtype, data):
    check, strategy = CHECKS[op]
    check(device, dtype, **data.draw(strategy))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [26, 64, 80, 96, 128])
def test_attention_at_every_head_size(device, dtype, size):
    decoding, mixed = [(0, 1), (63, 1), (64, 1), (1300, 1)], [(70, 1), (900, 1), (0, 65), (200, 1), (100, 29)]
    cases.check_cached_attention(device, dtype, decoding, (14, 2), size, 1.0, True, spare=4)
    cases.check_cached_attention(device, dtype, mixed, (14, 2), size, 0.75, window=70, spare=1, padding=1)
    cases.check_cached_attention(device, dtype, [(0, 5), (61, 5), (1300, 5)], (14, 2), size, 1.0, True, spare=1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("window", [None, 4096])
def test_attention_to_a_long_history(device, dtype, window):
    cases.check_cached_attention(device, dtype, [(8191, 1)], (8, 2), 128, window=window)
    cases.check_cached_attention(device, dtype, [(5000, 20), (5, 1)], (4, 1), 64, window=window, padding=11)


@pytest.mark.parametrize("dtype", FLOATS)
def test_projections_of_every_count_of_rows(device, dtype):
    for m in range(1, 71):
        cases.check_project(device, dtype, m, 128, 192, "rms", "gated", "silu", stream="spiked")
        cases.check_project(device, dtype, m, 192, 128, None, "residual", bias=True)
