import numpy as np
import pytest

import tilescope as ts
from tilescope.serving.pricing import Pricer, price_parts
from tilescope.serving.step import Lengths, ServedModel, typical_rows
from tilescope.sim import get_machine
from tilescope.spec.models import load_model


def served(name, devices):
    return ServedModel(load_model(name), devices=devices)


def test_a_cache_is_divided_down_to_one_kv_head_and_an_mla_cache_not_at_all():
    assert [served("llama-3.1-8b", count).bytes_per_token for count in (1, 4, 8, 16)] == [
        131072,
        32768,
        16384,
        16384,
    ]
    assert [served("deepseek-v3", count).bytes_per_token for count in (1, 8)] == [70272, 70272]


@pytest.mark.parametrize(("name", "billions"), [("llama-3.1-8b", 8.03), ("deepseek-v3", 671)])
def test_the_devices_together_hold_the_weights_about_once(name, billions):
    assert served(name, 1).weight_bytes == pytest.approx(2e9 * billions, rel=0.005)
    assert 8 * served(name, 8).weight_bytes == pytest.approx(2e9 * billions, rel=0.02)


def test_devices_shorten_a_step_by_less_than_their_number():
    machine, step = get_machine("h100"), [Lengths(1, 1001, 1)] * 32
    one, four = (price_parts(served("llama-3.1-70b", count).step(step), machine).sum() for count in (1, 4))
    assert one / 4 < four < one / 2
    assert Pricer(served("llama-3.1-70b", 4), machine).decode([1000] * 32) == pytest.approx(four, rel=0.05)


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(ts.InputError, match="tensor_parallel may be 1, 2, 4, 8, 16, 32"):
        served("llama-3.1-8b", 3).step([Lengths(1, 1, 1)])


@pytest.mark.parametrize("tokens", [1, 7, 64, 3000])
def test_typical_rows_are_like_drawn_ones(tokens):
    rows = np.array(typical_rows(tokens, 8, 256))
    assert rows.sum() == 8 * tokens and rows.min() >= 0 and rows.max() <= tokens
    assert np.count_nonzero(rows) == pytest.approx(256 * (1 - (1 - 8 / 256) ** tokens), abs=1.5)
    assert rows.var() == pytest.approx(tokens * 8 / 256 * (1 - 8 / 256), rel=0.15)
