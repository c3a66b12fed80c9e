import numpy as np
import pytest

from tilescope.check.diff import judge
from tilescope.check.expect import expect_attention
from tilescope.check.faults.catalogue import faults
from tilescope.check.faults.host import Host

NAN, INF = np.nan, np.inf
SMALLEST = {  # right, then faulty; worked out by hand
    "causal-top-left": ([1.5, 2], [0, 0.5]),
    "window-too-wide": ([3], [2.5]),
    "window-too-narrow": ([3], [3.5]),
    "stray-window": ([2.5], [3.5]),
    "masked-tiles-visited": ([255], [8256]),
    "cap-after-mask": ([1], [0.8192]),
    "unused-slots": ([2], [NAN]),
    "consecutive-reads": ([1.5, 2, 2.5], [1.5, 6 / 5, 6 / 6]),
    "consecutive-writes": ([1.5, 2, 2.5], [1.5, 6 / 5, 6 / 6]),
    "padding-slot-wraps": ([3], [0.75]),
    "offset-overflow": ([2**31], [-(2**31)]),
    "zero-scale": ([0] * 4, [NAN] * 4),
    "rotation-not-undone": ([1, 2, 3, 4], [5, -1, -2, 0]),
    "int8-saturation": ([50000], [32767]),
    "f16-overflow": ([131072], [INF]),
    "ragged-group": ([40, 80], [40, 32]),
    "tail-stride": ([6, 7], [4.5, 5.5]),
    "rope-pairing": ([0.5403, 0, 0.8415, 0], [0.5403, 0.8415, 0, 0]),
    "scale-from-cache-width": ([0.7604], [0.6608]),
    "scale-without-yarn": ([0.8969], [0.7604]),
    "finite-maximum": ([2], [0]),
    "finite-mask": ([2], [0]),
    "masked-tile-nan": ([1.5, 2.5], [1.5, NAN]),
    "empty-sequence": ([0], [NAN]),
    "empty-split": ([5], [NAN]),
    "empty-merge": ([5], [NAN]),
    "empty-lse": ([-INF], [INF]),
    "merge-base-2": ([0.25], [0.1701]),
    "lse-base-2": ([0.6931], [1]),
    "batch-dependent-bits": ([2**22 + 0.5] * 2, [2**22 + 0.5, 2**22]),
}
each_fault = pytest.mark.parametrize("fault", faults().values(), ids=faults())


def passes(walk, with_lse=True):
    out, lse = walk.attend_all()
    return judge(out, expect_attention(walk.call), lse if with_lse else None).ok


@each_fault
def test_the_smallest_input(fault):
    for kind, wanted in zip((Host, fault.walk), SMALLEST[fault.name], strict=True):
        np.testing.assert_allclose(fault.smallest(kind), wanted, rtol=0, atol=1e-4)


@each_fault
def test_its_trial_shows_it(fault):
    right, faulty = fault.trial.walk(), fault.trial.walk(fault.walk)
    assert getattr(fault.walk, fault.step) is not getattr(Host, fault.step)
    assert passes(right)
    if fault.name == "masked-tiles-visited":
        assert passes(faulty) and faulty.tiles_visited() > 2 * right.tiles_visited()
    elif fault.name == "batch-dependent-bits":
        assert passes(faulty) and (faulty.attend_all()[0] != right.attend_all()[0]).any()
    else:
        assert not passes(faulty)


@pytest.mark.parametrize("name", [name for name, fault in faults().items() if fault.ordinary])
def test_an_ordinary_test_misses_it(name):
    fault = faults()[name]
    assert passes(fault.trial.change(**fault.ordinary).walk(fault.walk), with_lse=False)
