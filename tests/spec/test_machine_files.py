import pytest

from tilescope.spec.errors import InputError
from tilescope.spec.machine_files import format_machine, load_machine, machine_names, parse_machine


@pytest.mark.parametrize("name", machine_names())
def test_every_constant_has_a_source_and_survives_a_round_trip(name):
    machine = load_machine(name)
    constants = machine.model_fields_set - {"name", "kind", "description", "kernels", "accuracy", "sources"}
    for family, kernel in machine.kernels.items():
        constants |= {f"kernels.{family}.{key}" for key in kernel.model_fields_set}
    assert constants == {key for key, source in machine.sources.items() if source}
    assert parse_machine(format_machine(machine)).model_dump() == machine.model_dump()


def test_the_built_in_chips():
    assert load_machine("Ascend910B").name == "ascend910b2"
    assert [load_machine(f"ascend910b{model}").cores for model in (1, 2, 3, 4)] == [24, 24, 20, 20]
    peaks = {"ascend910b": 353.9, "ascend910b4": 245.8, "ascend310p": 69.5, "a100": 311.9, "h100": 989.4}
    for name, teraflops in peaks.items():
        machine = load_machine(name)
        assert 2 * machine.cores * machine.macs_per_us() / 1e6 == pytest.approx(teraflops, abs=0.1)


def test_a_new_chip_is_a_short_file(tmp_path):
    path = tmp_path / "h800.toml"
    text = 'version = 1\r\nbase = "h100"\r\ncores = 114\r\n[kernels.matmul]\r\nlaunch_us = 4\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    machine, base = load_machine(path), load_machine("h100")
    assert (machine.name, machine.cores, machine.memory_gbs) == ("h800", 114, base.memory_gbs)
    assert machine.kernel("matmul_int8") == base.kernel("matmul").replace(launch_us=4)
    assert "cores" not in machine.sources
    assert machine.accuracy["matmul"].borrowed_from == "h100"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cores = 0", "cores is 0"),
        ("clock_mhz = nan", "clock_mhz is nan"),
        ("memory_gps = 5", "unknown key 'memory_gps': did you mean 'memory_gbs'"),
        ('memory_gbs = { value = 3, unit = "TB/s" }', "memory_gbs is given in TB/s; convert it to GB/s"),
        ("memory_gbs = { source = 'me' }", "memory_gbs must be a value"),
        ("[kernels.matmul]\nlaunch_us = -1", r"\[kernels.matmul\] launch_us is -1"),
        ("[kernels.gemm]\nlaunch_us = 1", r"unknown table \[kernels.gemm\]"),
        ("kernels = 3", "kernels must hold tables"),
        ("cores = = 3", "line 3"),
    ],
)
def test_a_bad_file_is_named_with_its_field_or_line(tmp_path, text, message):
    path = tmp_path / "mine.toml"
    path.write_text(f'version = 1\nbase = "a100"\n{text}\n')
    with pytest.raises(InputError, match=rf"mine\.toml: .*{message}"):
        load_machine(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kind = 'gpu'", "version is missing"),
        ("version = 2", "version is 2"),
        ("version = 1\nkind = 'gpu'", "cores is missing"),
    ],
)
def test_a_file_must_be_whole_and_of_this_version(text, message):
    with pytest.raises(InputError, match=message):
        parse_machine(text)


def test_an_unknown_machine_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'ascend910c'"):
        load_machine("ascend-910c")
