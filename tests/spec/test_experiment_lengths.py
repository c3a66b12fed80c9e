import numpy as np
import pytest

from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.lengths import parse_lengths


@pytest.mark.parametrize(
    "text",
    [
        "128,256,4096",
        "128, 256, 4k,",
        "128 256\t4096",
        "128;256;4096",
        "\ufeff128\r\n256\r\n\r\n4096\r\n",
        "[128, 256, 4096]",
        "(128, 256, 4_096)",
        "[ 128  256 4096]",
        '"128","256","4096"',
        "128.0 2.56e2 4K",
        "array([128, 256, 4096], dtype=int32)",
        "tensor([ 128,  256, 4096], device='cuda:0', dtype=torch.int32)",
        "[np.int64(128), np.int64(256), np.int64(4096)]",
        "seq_lens = [128, 256, 4096]",
    ],
)
def test_lists_in_any_usual_spelling(text):
    assert parse_lengths("kv_len", text, batch=1) == (128, 256, 4096)


@pytest.mark.parametrize("text", ["4,096", "32,768", "1,024 2,048", "16 384", "4.096", "1,500\n2,300\n700"])
def test_thousands_separators_are_never_read_as_a_list(text):
    with pytest.raises(InputError, match="thousands separators"):
        parse_lengths("kv_len", text, batch=1)


def test_the_batch_or_a_space_settles_that_doubt():
    assert (
        parse_lengths("kv_len", "32,768", batch=2) == parse_lengths("kv_len", "32, 768", batch=1) == (32, 768)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has 0 lengths"),
        ("12, abc", "'abc' is not a whole number"),
        ("1.5", "not a whole number"),
        ("[1, 2, ..., 9]", "paste all"),
        ("unifrom(1, 2)", "did you mean 'uniform'"),
        ("uniform(9, 2)", "lowest, highest"),
        ("lognormal(9)", "median, sigma"),
    ],
)
def test_bad_lengths_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_lengths("kv_len", text, batch=1)


def test_distributions_follow_their_parameters_and_seed():
    def draw(text, **fields):
        return Experiment().change(batch=4000, kv_len=text, **fields).problem.kv_lens

    assert set(draw("uniform(3, 6)")) == set(draw("3..6")) == {3, 4, 5, 6}
    assert np.median(draw("lognormal(2k, 0.5)")) == pytest.approx(2048, rel=0.05)
    assert draw("normal(1000, 100)").std() == pytest.approx(100, rel=0.05)
    assert (draw("1..999", seed=1) == draw("1..999", seed=1)).all()
    assert (draw("1..999", seed=1) != draw("1..999", seed=2)).any()
    assert draw("normal(4, 9)", q_len=3).min() == 3
