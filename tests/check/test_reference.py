"""The reference against values worked out by hand, and against a loop over scalars."""

import math

import numpy as np
import pytest

from tilescope.check import reference
from tilescope.spec.masks import BlockSparse


def equal_scores(values, q_len=1, **options):
    v = np.array(values, float).reshape(-1, 1, 1)
    out, lse = reference.attention(np.zeros((q_len, 1, 1)), 0 * v, v, **options)
    return out.ravel().tolist(), lse.ravel().tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"q_len": 2}, [1.5, 2]),
        ({"q_len": 2, "causal": False}, [2, 2]),
        ({"q_len": 2, "tokens": [0]}, [1.5]),
        ({"window": 3}, [3]),
        ({"q_len": 3, "chunk": 3}, [1, 3, 3.5]),
        ({"mask": [[True, False, False, True, False, True]]}, [1.5]),
        ({"q_len": 2, "indices": [[4, 1, -1], [4, 1, -1]]}, [1, 2.5]),
        ({"bias": [[-np.inf, 0, -np.inf, -np.inf, math.log(2)]]}, [3]),
        ({"sinks": [math.log(5)]}, [1]),
        ({"active": False}, [0]),
        ({"window": 2, "alibi": "linear", "alibi_slopes": [math.log(3)]}, [3.75]),
    ],
)
def test_which_keys_count(options, expected):
    assert equal_scores(range(5), **options)[0] == pytest.approx(expected)


def test_a_query_that_sees_nothing_gives_zero():
    assert equal_scores([]) == equal_scores([7], mask=[[False]]) == ([0], [-np.inf])


def test_very_low_scores_do_not_underflow():
    out, lse = reference.attention([[[1.0]]], [[[-6e4]], [[-6e4]]], [[[1.0]], [[3.0]]], scale=1)
    assert (out.item(), lse.item()) == pytest.approx((2, -59999.307))


def test_image_blocks_see_their_neighbours_and_text_sees_all():
    pattern = BlockSparse(image_tokens=3, q_images=1, kv_images=2, before=2, after=1, block=1)
    score = reference.scores(np.zeros((4, 1, 1)), np.zeros((7, 1, 1)), causal=False, sparse=pattern)
    rows = ["".join("x" if seen else "." for seen in row) for row in np.isfinite(score[:, 0])]
    assert rows == ["x..x..x", "xx.xx.x", ".xx.xxx", "xxxxxxx"]


def test_grouped_heads_and_the_order_of_score_changes():
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(size=(2, 6, 3)), rng.normal(size=(4, 2, 3)), rng.normal(size=(4, 2, 5))
    bias, logn, slopes = rng.normal(size=(2, 6, 4)), [1.5, 2.0], [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
    out, lse = reference.attention(
        q, k, v, scale=0.7, q_scale=2.0, logn=logn, clamp=(-1, 3), softcap=2, alibi="sqrt", bias=bias
    )
    for token, head in np.ndindex(2, 6):
        position, weights = 2 + token, []
        for key in range(position + 1):
            score = min(3, max(-1, 2 * q[token, head] @ k[key, head // 3] * logn[token] * 0.7))
            score = 2 * math.tanh(score / 2) - slopes[head] * math.sqrt(position - key)
            weights.append(math.exp(score + bias[token, head, key]))
        assert out[token, head] == pytest.approx(weights @ v[: position + 1, head // 3] / sum(weights))
        assert lse[token, head] == pytest.approx(math.log(sum(weights)))


def test_matmul_and_int8_rows():
    assert reference.matmul([[1, 2]], [[3, 4], [5, 6]], bias=[1, 0], accumulate=[[0, 9]]).tolist() == [
        [12, 26]
    ]
    assert reference.int8_rows([[254, 3.1], [0, 0]]).tolist() == [[254, 4], [0, 0]]
    assert reference.int8_rows([-55, 200, 3.1], symmetric=False).tolist() == [-55, 200, 3]
