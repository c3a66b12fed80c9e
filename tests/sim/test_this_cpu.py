import pytest

from tilescope.sim import cpu, get_machine, machines, simulate
from tilescope.spec.machine import Accuracy
from tilescope.spec.problem import Attention


def test_this_cpu_is_measured_again_only_if_it_was_busy_or_its_file_is_damaged(tmp_path, monkeypatch):
    path = tmp_path / "cache" / "cpu.toml"
    monkeypatch.setattr(machines, "_remembered_at", lambda isa, threads: path)

    def in_a_new_process(busy):
        monkeypatch.setattr(machines, "_measured", {})
        for module in (machines, cpu):
            monkeypatch.setattr(module, "is_busy", lambda: busy)
        return get_machine("cpu", threads=2)

    measured = in_a_new_process(busy=True)
    assert (measured.cores, measured.sources["memory_gbs"]) == (2, "measured")
    assert "held-out timings (this CPU" in simulate(Attention(), None, measured).error_note

    calls, idle = [], measured.replace(sources=measured.sources | {"clock_mhz": "measured"})
    monkeypatch.setattr(cpu, "measure_cpu", lambda threads: calls.append(threads) or idle)
    assert in_a_new_process(busy=True).model_dump() == measured.model_dump()
    assert calls == []
    for _ in range(2):
        assert in_a_new_process(busy=False).sources["clock_mhz"] == "measured"
        assert calls == [2]
    path.write_text("version = ")
    assert in_a_new_process(busy=False) == idle
    assert calls == [2, 2]


@pytest.mark.parametrize(("error", "measurements"), [(10, 1), (60, 2)])
def test_a_first_fit_that_is_poor_is_repeated_once(tmp_path, monkeypatch, error, measurements):
    accuracy = {"decode": Accuracy(error=error, rows=6, source="this CPU")}
    calls, found = [], get_machine("cpu", threads=2, measure=False).replace(accuracy=accuracy)
    monkeypatch.setattr(machines, "_remembered_at", lambda isa, threads: tmp_path / "cpu.toml")
    monkeypatch.setattr(machines, "is_busy", lambda: False)
    monkeypatch.setattr(cpu, "measure_cpu", lambda threads: calls.append(threads) or found)
    for _ in range(3):
        monkeypatch.setattr(machines, "_measured", {})
        get_machine("cpu", threads=2)
    assert len(calls) == measurements
