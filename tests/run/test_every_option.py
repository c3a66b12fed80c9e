"""Format x layout x mask x tile x lengths, on the C kernels, against the reference."""

from hypothesis import given, settings

from experiments import attention_experiments, kernel_verdict, matmul_experiments


@settings(max_examples=400)
@given(attention_experiments())
def test_attention(experiment):
    verdict = kernel_verdict(experiment)
    assert verdict.ok, verdict
    assert verdict.checked_rows == verdict.rows


@settings(max_examples=200)
@given(matmul_experiments())
def test_matmul(experiment):
    verdict = kernel_verdict(experiment)
    assert verdict.ok, verdict
    assert verdict.checked_rows == verdict.rows
