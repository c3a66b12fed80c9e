from tilescope.sim import cpu, get_machine, machines, simulate
from tilescope.spec.problem import Attention


def test_this_cpu_is_measured_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    path = tmp_path / "cache" / "cpu.toml"
    monkeypatch.setattr(machines, "_remembered_at", lambda isa, threads: path)
    monkeypatch.setattr(machines, "_measured", {})
    measured = get_machine("cpu", threads=2)
    assert (measured.cores, measured.sources["clock_mhz"], measured.sources["memory_gbs"]) == (
        2,
        "measured",
        "measured",
    )
    assert "held-out timings (this CPU" in simulate(Attention(), None, measured).error_note

    calls = []
    monkeypatch.setattr(cpu, "measure_cpu", lambda threads: calls.append(threads) or measured)
    machines._measured.clear()
    assert get_machine("cpu", threads=2).model_dump() == measured.model_dump()
    assert not calls
    machines._measured.clear()
    path.write_text("version = ")
    assert get_machine("cpu", threads=2) == measured
    assert calls == [2]
