"""What `Sample` draws: its distribution, its seeds, and its edge cases."""

import numpy as np
import pytest

from tests.ops import formulas
from tests.ops.inputs import Inputs
from tests.ops.steps import Step
from tests.ops.token_cases import run_sample
from warpnet.core.ops import Sample
from warpnet.core.sampling import DRAW, SKIP, Sampling

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 12},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02},
]
LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)


def draw(device, logits, count, cached=None, **settings):
    """A token for each seed from 0 to `count`, or for one seed after each of the `cached` lengths."""
    rows = [{"seed": seed, **settings} for seed in range(count)]
    tokens = []
    for start in range(0, count, 128):
        some = slice(start, start + 128)
        tokens += run_sample(device, np.tile(logits, (len(rows[some]), 1)), rows[some], cached and cached[some])[
            0
        ].tolist()
    return np.array(tokens)


def fits(tokens, scores):
    """Pearson's test at a level of one in ten thousand, by Wilson and Hilferty's cube root."""
    expected = len(tokens) * formulas.softmax(scores).values
    found = np.bincount(tokens, minlength=len(scores))
    assert not found[expected == 0].any()
    cells = np.where(expected < 5, expected.argmax(), np.arange(len(scores)))  # rare tokens are too noisy alone
    expected, found = (np.bincount(cells, counts)[np.unique(cells)] for counts in (expected, found))
    freedom = len(found) - 1
    variance = 2 / (9 * freedom)
    return ((found - expected) ** 2 / expected).sum() < freedom * (1 - variance + 3.72 * variance**0.5) ** 3


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_frequencies_over_seeds_fit_the_distribution(device, filters):
    tokens, scores = draw(device, LOGITS, 4096, **filters), formulas.sampling_scores(LOGITS, [], **filters)
    assert fits(tokens, scores)
    assert not fits(tokens, 1.25 * scores)


def test_frequencies_along_one_sequence_fit_the_distribution(device):
    tokens = draw(device, LOGITS, 1536, list(range(1536)), temperature=1.0, seed=7)
    assert fits(tokens, LOGITS.astype(np.float64))


def test_a_draw_depends_on_the_whole_seed_and_not_on_its_row(device):
    seeds = [5, 5 + 2**32, 5 + 2**63, 6, 5]
    rows = [{"temperature": 1.0, "seed": seed} for seed in seeds]
    tokens, _ = run_sample(device, np.zeros((5, 50_257)), rows, spare=3)
    assert tokens[0] == tokens[4] == run_sample(device, np.zeros((1, 50_257)), rows[:1])[0][0]
    assert len(set(tokens)) == 4


def test_greedy_takes_the_first_of_equals(device):
    logits = np.full((3, 50_257), -3.0)
    logits[0, [40_000, 777, 50_256]] = logits[1, 50_256] = -1
    assert run_sample(device, logits, [{}] * 3)[0].tolist() == [777, 50_256, 0]


@pytest.mark.parametrize("filters", [{"top_k": 1}, {"top_k": 2}, {"top_p": 0.01}, {"min_p": 1.0}], ids=str)
def test_equal_logits_are_kept_together(device, filters):
    logits = np.array([0.0, -0.25, -0.0, -0.5, 0.0])
    assert set(draw(device, logits, 128, temperature=1.0, **filters)) == {0, 2, 4}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_fails_its_row_alone(device, value, temperature):
    logits = np.zeros((4, 50_257))
    logits[:, 9] = 100
    logits[0, 0] = logits[2, -1] = logits[3, 5] = value
    tokens, _ = run_sample(device, logits, [{"temperature": temperature, "top_k": 5}] * 4, targets=[DRAW] * 3 + [SKIP])
    assert tokens.tolist() == [-1, 9, -1, 0]


@pytest.mark.parametrize("mean", [10.0, -10.0])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_penalty_reaches_each_place_of_the_history_once_and_no_other(device, temperature, mean):
    """Token 7 leads 8 by less than the penalty takes. It stands at one place, which may be just past the end."""
    marks = [(1, 0), (64, 63), (65, 64), (3000, 0), (3000, 1500), (3000, 2999), (1, 1), (65, 65), (3000, 3000)]
    make = Inputs(device, "float32")
    step, logits = Step(make, [(length - 1, 1) for length, _ in marks] + [(199, 1)]), np.full((10, 50_257), mean - 5)
    logits[:, [7, 8]] = mean, mean - 0.5
    for index, (length, place) in enumerate(marks):
        step.samplings[index] = Sampling(temperature, top_k=1, penalty=1.1)
        step.tokens[step.places(index)] = 50_256 if length > 1 else 0
        step.tokens[step.pages[index][place // 64], place % 64] = 7
    step.samplings[9] = Sampling(temperature, top_k=1, penalty=1.04)  # too weak to matter, unless applied twice
    step.tokens[step.places(9)] = 7
    tokens = Sample(make.tensor(logits), step.history(), step.parameters()).run()
    assert tokens.numpy().tolist() == [8] * 6 + [7] * 4


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({"top_p": 0.699}, 2),
        ({"top_p": 0.701}, 3),
        ({"top_k": 3}, 3),
        ({"top_k": 3, "top_p": 0.777}, 2),
        ({"top_k": 3, "top_p": 0.779}, 3),
        ({"min_p": 0.499}, 3),
        ({"min_p": 0.501}, 2),
        ({"top_p": 0.56, "min_p": 0.7, "temperature": 0.5}, 1),
        ({"top_p": 0.5, "min_p": 0.6}, 2),
    ],
    ids=str,
)
def test_each_filter_cuts_at_its_threshold(device, filters, kept):
    tokens, logits = [4000, 3, 4099, 1024], np.full(4100, -40.0)
    logits[tokens] = np.log([0.4, 0.3, 0.2, 0.1])
    assert set(draw(device, logits, 128, **{"temperature": 1.0} | filters)) == set(tokens[:kept])


def test_extreme_temperatures_give_a_likeliest_or_any_token(device):
    assert set(draw(device, LOGITS * 100, 32, temperature=1e-37, top_p=0.9)) == {LOGITS.argmax()}
    assert fits(draw(device, LOGITS, 1024, temperature=1e30), np.zeros(len(LOGITS)))


@pytest.mark.parametrize("penalty", [1.0, 1.4])
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_formula_is_that_of_transformers(filters, penalty):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    random = np.random.default_rng(1)
    logits, seen = random.normal(0, 2, (50, 300)).astype(np.float32), random.integers(300, size=(50, 200))
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(filters["temperature"]),
            transformers.TopKLogitsWarper(filters.get("top_k", 300)),
            transformers.TopPLogitsWarper(filters.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(filters.get("min_p", 0.0)),
        ]
    )
    wanted = processors(torch.from_numpy(seen), torch.from_numpy(logits)).softmax(1).numpy()
    scores = [formulas.sampling_scores(*row, **filters, penalty=penalty) for row in zip(logits, seen, strict=True)]
    np.testing.assert_allclose(formulas.softmax(np.array(scores)).values, wanted, rtol=1e-4)
