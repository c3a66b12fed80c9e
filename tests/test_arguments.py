"""A name given where the value built from it belongs, as on the command line, is refused with the fix."""

import pytest

import tilescope as ts


@pytest.mark.parametrize(
    "call",
    [ts.run_experiment, ts.tune_experiment, ts.compare_cache_modes, lambda name: ts.sweep(name, "batch")],
)
def test_a_preset_is_no_experiment(call):
    with pytest.raises(ValueError, match="experiment is a str; build one with make_experiment"):
        call("mla-low-latency")


@pytest.mark.parametrize("call", [ts.replay, ts.sweep_serving, ts.open_step])
def test_names_are_no_trace_and_no_scenario(call):
    scenario = ts.make_scenario("gpt2", "h100")
    with pytest.raises(ValueError, match="trace is a str; build one with make_trace"):
        call("chat", scenario)
    with pytest.raises(ValueError, match="scenario is a str; build one with make_scenario"):
        call(ts.make_trace("chat", scenario), "gpt2")
