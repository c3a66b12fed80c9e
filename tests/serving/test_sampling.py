import numpy as np
import pytest
from scipy.stats import chisquare

import tilescope as ts
from tilescope.serving.mistakes import verify_as_sketched
from tilescope.serving.sampling import Sampling, verify

LOGITS = np.log([0.1, 0.4, 0.2, 0.3])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.71}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.71}, [0, 4, 0, 3]),
    ],
)
def test_temperature_then_top_k_then_top_p(settings, weights):
    np.testing.assert_allclose(Sampling(**settings).probabilities(LOGITS), np.divide(weights, sum(weights)))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.3), (None, 0.99), (700, 0.9)])
def test_the_cuts_match_transformers(need_module, top_k, top_p):
    torch, process = need_module("torch"), need_module("transformers.generation.logits_process")
    logits = np.random.default_rng(0).normal(size=5000)
    scores = torch.tensor(logits[None] / 0.7)
    for cut in (process.TopKLogitsWarper(top_k or 5000), process.TopPLogitsWarper(top_p)):
        scores = cut(None, scores)
    ours = Sampling(temperature=0.7, top_k=top_k, top_p=top_p).probabilities(logits)
    np.testing.assert_allclose(ours, scores.softmax(-1)[0].numpy(), rtol=1e-9)


@pytest.mark.parametrize("draw", ["multinomial", "exponential"])
def test_both_draws_follow_the_distribution(draw):
    tokens, logs = ts.sample(np.tile(LOGITS, (3000, 1)), top_k=3, draw=draw)
    counts = np.bincount(tokens)
    assert counts[0] == 0
    assert chisquare(counts[1:], 3000 * np.array([4, 2, 3]) / 9).pvalue > 0.01
    np.testing.assert_allclose(logs, LOGITS[tokens] - np.log(0.9))


def test_a_row_with_its_own_seed_does_not_depend_on_the_others():
    logits = np.random.default_rng(1).normal(size=(6, 1000))
    together = ts.sample(logits, top_p=[0.9] * 6, seed=range(6))[0]
    assert together.tolist() == [ts.sample(logits[[row]], top_p=0.9, seed=row)[0][0] for row in range(6)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0, 1.0],), "rows, vocabulary"),
        (([[0.0, np.nan]],), "no NaN"),
        (([[-np.inf]],), "a finite value"),
        (([[0.0]], -1), "temperature"),
        (([[0.0]], 1, [1, 2]), "top_k has shape"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ts.InputError, match=message):
        ts.sample(*arguments)


def p_value_of_three_tokens(rule, runs=6000):
    """Both models are Markov chains, so the chance of every three-token text is known exactly."""
    random, sampling = np.random.default_rng(0), Sampling(temperature=1)
    target, draft = random.dirichlet([3] * 3, (2, 3))
    counts = np.zeros((3, 3, 3))
    for _ in range(runs):
        text = [0]
        while len(text) < 4:
            drafted = [sampling.pick(draft[text[-1]], random)]
            drafted.append(sampling.pick(draft[drafted[0]], random))
            seen = [text[-1], *drafted]
            text += rule(drafted, draft[seen[:-1]], target[seen], sampling, random)
        counts[*text[1:4]] += 1
    chances = np.einsum("a,ab,bc->abc", target[0], target, target)
    return chisquare(counts.ravel(), runs * chances.ravel()).pvalue


def test_speculation_keeps_the_distribution_and_the_sketched_rule_does_not():
    assert p_value_of_three_tokens(verify) > 0.01
    assert p_value_of_three_tokens(verify_as_sketched) < 1e-9
