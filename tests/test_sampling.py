import pytest
import torch

import core
from core.engine.sampling import Sampling

PROBABILITIES = torch.tensor([0.1, 0.4, 0.0, 0.3, 0.2])


@pytest.mark.parametrize(
    ("keywords", "weights"),
    [
        ({"temperature": 1}, [1, 4, 0, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 0, 9, 4]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 0, 3, 2]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 0, 3, 2]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
    ],
    ids=str,
)
def test_evenly_spread_uniforms_give_the_distribution(keywords, weights):
    uniforms = torch.arange(1000, dtype=torch.float64) / 1000
    tokens = Sampling(**keywords).sample(PROBABILITIES.log().expand(1000, -1), uniforms)
    shares = tokens.bincount(minlength=5) / 1000
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=2e-3)
    assert [share > 0 for share in shares] == [weight > 0 for weight in weights]


def test_a_seed_repeats_and_nothing_else_does(hybrid):
    with core.LLM(hybrid, device="cpu") as llm:
        runs = [
            tuple(llm.generate([[1]], 20, temperature=1, seed=seed)[0].token_ids)
            for seed in (1, 1, 2, None, None)
        ]
    assert runs[0] == runs[1]
    assert len(set(runs)) == 4
