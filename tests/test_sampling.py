"""The reference sampler and the kernel, each against a plain computation in numpy."""

import math

import attrs
import numpy as np
import pytest
import torch

import core
from core.ops import NOT_FINITE, NOTHING_ALLOWED, SamplingBatch, SamplingRequest, SamplingRow
from core.ops.sampling import gumbel_noise


@attrs.frozen
class Rig:
    force: str
    device: str
    vocabularies: tuple
    samples: int

    def __call__(self, logits, rows, history=(0,), bias=None, allowed=None):
        """Every row gets the same logits. Row 0 of each table holds the last three arguments."""
        vocabulary = len(logits)
        request = SamplingRequest(dtype=logits.dtype, vocabulary=vocabulary, max_rows=len(rows))
        sample = core.select_backends(requests=[request], device=self.device, force=self.force)
        bits = np.zeros(32 * request.mask_words, bool)
        bits[allowed or []] = True
        tables = {
            "packed": SamplingBatch.pack(rows),
            "histories": torch.tensor([history], dtype=torch.int32),
            "biases": torch.zeros(1, vocabulary) if bias is None else bias[None],
            "masks": torch.from_numpy(np.packbits(bits, bitorder="little").view(np.int32))[None],
        }
        batch = SamplingBatch(rows=rows, **{k: v.to(self.device) for k, v in tables.items()})
        return sample.build(request)(logits.to(self.device).expand(len(rows), -1), batch).tolist()


@pytest.fixture(
    params=[
        Rig("reference", "cpu", (1001,), 2000),
        pytest.param(Rig("sampling", "cuda", (1001, 8193, 248_320), 60_000), marks=pytest.mark.gpu),
    ],
    ids=["reference", "kernel"],
)
def sample(request):
    return request.param


def ranking(scores, row, slack=0.0):
    """All tokens from the best down, and how many of them the row keeps."""
    scores = scores.double().numpy()
    order = np.lexsort((np.arange(len(scores)), -scores))
    weights = np.exp((scores[order] - scores.max()) / row.temperature)
    weights = weights[weights >= row.min_p][: row.top_k or None]
    reached = np.cumsum(weights) >= (row.top_p + slack) * weights.sum()
    return order, int(reached.argmax()) + 1 if row.top_p < 1 else len(weights)


def favouring(token, vocabulary, device):
    """A position at which the token's noise is so high that it wins, if it is kept at all."""
    positions = torch.arange(200 * vocabulary, device=device)
    return int(gumbel_noise(0, positions, torch.tensor(token, device=device)).argmax())


SHAPES = {
    "flat": lambda size: torch.randn(size) * 0.5,
    "peaked": lambda size: torch.randn(size) - 1.1 * torch.randperm(size).add(1).log(),
    "few values": lambda size: torch.randint(-1, 2, (size,)) * torch.randn(size).sign() / 2,
    "all equal": lambda size: torch.full((size,), -3.0),
}
CUTOFFS = [
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 900},
    {"top_p": 0.31},
    {"top_p": 0.9},
    {"top_k": 20, "top_p": 0.81},
    {"top_k": 900, "top_p": 0.52},
    {"min_p": 0.2},
    {"min_p": 0.05, "top_k": 900, "top_p": 0.77},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_last_kept_token_can_win_and_the_first_dropped_cannot(sample, shape, dtype):
    for vocabulary in sample.vocabularies:
        logits, rows, expected = SHAPES[shape](vocabulary).to(dtype), [], []
        for cutoff in CUTOFFS:
            row = SamplingRow(temperature=1.3, **cutoff)
            # A float32 probability is good to about one part in a million.
            (order, least), (_, most) = (ranking(logits, row, slack) for slack in (-1e-6, 1e-6))
            for place in (least - 1, most)[: 1 + (most < vocabulary)]:
                position = favouring(token := int(order[place]), vocabulary, sample.device)
                rows.append(attrs.evolve(row, position=position))
                expected.append((token, place < least))
        uncut = sample(logits, [SamplingRow(temperature=1.3, position=r.position) for r in rows])
        probes = [i for i, (token, _) in enumerate(expected) if uncut[i] == token]
        assert len(probes) > 0.8 * len(rows)  # The others would lose even without a cutoff.
        found = sample(logits, rows)
        assert [found[i] == expected[i][0] for i in probes] == [expected[i][1] for i in probes]


@pytest.mark.parametrize(
    ("keywords", "kept"),
    [
        ({"top_p": 0.8}, 8),
        ({"top_p": 0.81}, 9),
        ({"top_p": 1e-30}, 1),
        ({"top_k": 4, "top_p": 0.5}, 2),
        ({"top_k": 99}, 10),
        ({"min_p": 1.0}, 10),
    ],
    ids=str,
)
def test_equal_tokens_are_kept_from_the_lowest_id(sample, keywords, kept):
    rows = [SamplingRow(temperature=1.0, seed=seed, **keywords) for seed in range(150)]
    assert set(sample(torch.zeros(10), rows)) == set(range(kept))


def test_one_allowed_token_always_wins_and_none_is_reported(sample):
    rows = [SamplingRow(mask=0), *(SamplingRow(mask=0, temperature=0.1, **c) for c in CUTOFFS)]
    for vocabulary in sample.vocabularies:
        logits = torch.randn(vocabulary) * 20
        for token in (0, int(logits.argmin()), vocabulary - 1):
            assert set(sample(logits, rows, allowed=[token])) == {token}
        assert set(sample(logits, rows, allowed=[])) == {NOTHING_ALLOWED}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_not_finite_is_reported_even_if_masked(sample, value):
    rows = [SamplingRow(), SamplingRow(temperature=1.0, top_p=0.5), SamplingRow(mask=0)]
    for vocabulary in sample.vocabularies:
        logits = torch.randn(vocabulary).half()
        logits[-1] = value
        assert sample(logits, rows, allowed=[0]) == [NOT_FINITE] * 3


def test_penalties_and_the_bias_follow_their_definitions(sample):
    rng = np.random.default_rng(0)
    for vocabulary in sample.vocabularies:
        rivals = rng.choice(vocabulary, 8, replace=False)
        logits, bias = torch.full((vocabulary,), -50.0), torch.randn(vocabulary)
        logits[rivals] = torch.randn(8)
        history, rows, expected = rng.choice(rivals, 30).tolist(), [], []
        for _ in range(100):
            prompt_length, position = sorted(rng.integers(1, 30, 2).tolist())
            row = SamplingRow(
                history=0,
                bias=0,
                prompt_length=prompt_length,
                position=position,
                repetition_penalty=rng.choice([1, 0.4, 3.1]),
                presence_penalty=rng.choice([0, -0.7, 1.5]),
                frequency_penalty=rng.choice([0, -0.2, 0.6]),
            )

            def score(token, row=row, scores=logits + bias, history=history):
                value = float(scores[token])
                if token in history[: row.position]:
                    value *= 1 / row.repetition_penalty if value > 0 else row.repetition_penalty
                count = history[row.prompt_length : row.position].count(token)
                return value - count * row.frequency_penalty - (count > 0) * row.presence_penalty

            rows.append(row)
            expected.append(max(rivals, key=score))
        assert len(set(expected)) > 2
        assert sample(logits, rows, history, bias) == expected


def fits(tokens, probabilities):
    """Pearson's test, at a level of about one in a million (by Wilson and Hilferty's formula)."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    possible = probabilities > 0
    expected, freedom = len(tokens) * probabilities[possible], possible.sum() - 1
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    limit = freedom * (1 - 2 / (9 * freedom) + 4.75 * math.sqrt(2 / (9 * freedom))) ** 3
    return statistic < limit and not counts[~possible].any()


@pytest.mark.parametrize("cutoff", [{}, {"top_p": 0.9}, {"top_k": 6, "top_p": 0.95}], ids=str)
def test_frequencies_fit_and_a_slightly_wrong_samplers_do_not(sample, cutoff):
    logits, row = torch.linspace(0, 4, 9)[torch.randperm(9)], SamplingRow(temperature=0.8, **cutoff)
    order, kept = ranking(logits, row)
    probabilities = np.zeros(len(logits))
    probabilities[order[:kept]] = (logits[order[:kept]].double() / 0.8).softmax(0).numpy()

    def tokens(**changes):
        base = attrs.asdict(row) | changes
        places = (divmod(index, 100) for index in range(sample.samples))
        return sample(logits, [SamplingRow(**base | {"seed": s, "position": p}) for s, p in places])

    assert fits(tokens(), probabilities)
    # It is 5% too hot for the kernel. The reference is slow, and so has fewer samples to show it.
    assert not fits(tokens(temperature=0.8 * (1 + 12.25 / sample.samples**0.5)), probabilities)
    assert not fits(tokens(top_k=min(kept, 7) - 1), probabilities)


def test_the_noise_shows_an_error_of_two_percent():
    logits = torch.linspace(0, 4, 9, dtype=torch.float64)
    noise = gumbel_noise(2**64 - 1, torch.arange(300_000)[:, None], torch.arange(9))
    probabilities = logits.softmax(0).numpy()
    assert fits((logits + noise).argmax(1).numpy(), probabilities)
    assert not fits((logits / 1.02 + noise).argmax(1).numpy(), probabilities)
