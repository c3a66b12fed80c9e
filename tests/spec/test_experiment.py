import zlib
from base64 import urlsafe_b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilescope.spec.errors import InputError
from tilescope.spec.experiment import PROBLEMS, Experiment, fields_for
from tilescope.spec.experiment_files import (
    from_link,
    from_toml,
    load_experiment,
    save_experiment,
    to_link,
    to_toml,
)
from tilescope.spec.machine import Machine
from tilescope.spec.problem import Attention, Matmul
from tilescope.spec.schedule import Schedule

SAVED_FILE = """\
version = 1
machine = "ascend910b"
seed = 7

[problem]
op = "attention"
kv_heads = 1
head_dim = 576
latent_dim = 512
dtype = "int8"
batch = 2
kv_len = [100, 4096]
heads = 128
scale = 0.125

[schedule]
tile_kv = 128
v1 = [16, 256]
"""
SAVED_LINK = (
    "v=1&kv_heads=1&head_dim=576&latent_dim=512&dtype=int8&batch=2&kv_len=100,4096&heads=128&scale=0.125"
    "&tile_kv=128&v1=16,256&machine=ascend910b&seed=7"
)
SAVED = Experiment(
    problem=Attention(
        batch=2,
        kv_len=(100, 4096),
        heads=128,
        kv_heads=1,
        head_dim=576,
        latent_dim=512,
        dtype="int8",
        scale=0.125,
    ),
    schedule=Schedule(tile_kv=128, v1=(16, 256)),
    machine="ascend910b",
    seed=7,
)
MACHINE_FILE = 'version = 1\nbase = "h100"\ncores = 77\n'


def make(**fields):
    return Experiment().change(**fields)


def test_a_file_and_a_link_describe_an_experiment():
    assert from_toml(SAVED_FILE) == SAVED
    assert from_link(SAVED_LINK) == SAVED
    assert from_link(f"http://localhost:8000/workbench?{SAVED_LINK}#timeline") == SAVED
    assert to_link(SAVED) == SAVED_LINK


def test_a_file_holds_only_what_differs_from_the_defaults():
    assert to_toml(make(batch=4, page_size=16)) == 'version = 1\n\n[problem]\nop = "attention"\nbatch = 4\n'


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"kv_len": [5]},
        {"batch": 500, "kv_len": "lognormal(2k, 1)", "q_len": 2, "inactive": [3]},
        {"tree": [-1, 0, 0], "q_len": 3, "clamp": [-1e-7, 2.5e20], "alibi": "sqrt", "data": "large"},
        {"causal": False, "q_len": 512, "kv_len": 600, "sparse": "default"},
        {"causal": False, "q_len": 64, "sparse": "image_tokens=32,block=8"},
        {"kv_len": "20,3", "block_table": "5,2;7", "threads": 1},
        {"kv_len": 3, "block_table": [[4]]},
        {"kv_len": [0, 3], "block_table": [[], [4]]},
        {"head_keep": [8, 9], "c1": [32, 32, 64, 64, 128, 128], "combine_axis": False, "split_kv": 0},
        {"m": 3, "dtype": "w4a16", "group": 32, "order": "rows"},
        {"op": "row", "kind": "softmax"},
    ],
)
def test_round_trips(fields):
    experiment = make(**fields)
    assert from_toml(to_toml(experiment)) == experiment
    assert from_link(to_link(experiment)) == experiment


def test_a_machine_file_travels_by_content(tmp_path):
    (tmp_path / "mine.toml").write_text(MACHINE_FILE)
    (tmp_path / "run.toml").write_text('version = 1\nmachine = "mine.toml"\n')
    experiment = load_experiment(tmp_path / "run.toml")
    (tmp_path / "mine.toml").unlink()
    assert isinstance(experiment.machine, Machine) and experiment.machine.cores == 77
    assert from_link(to_link(experiment)) == from_toml(to_toml(experiment)) == experiment


@pytest.mark.parametrize("name", ["machine", "tensors"])
def test_links_and_uploads_cannot_name_a_file(tmp_path, name):
    path = tmp_path / "mine.toml"
    path.write_text(MACHINE_FILE)
    with pytest.raises(InputError, match="names a file"):
        from_link(f"v=1&{name}={path}")
    with pytest.raises(InputError, match="names a file"):
        from_toml(f'version = 1\n{name} = "{path}"')


def test_tensors_are_saved_relative_to_the_file_and_left_out_of_links(tmp_path):
    experiment = make(tensors=tmp_path / "dump.npz")
    save_experiment(experiment, tmp_path / "run.toml")
    assert 'tensors = "dump.npz"' in (tmp_path / "run.toml").read_text()
    assert load_experiment(tmp_path / "run.toml") == experiment
    assert to_link(experiment) == "v=1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch = 2", "version is missing"),
        ("version = 2", "version is 2"),
        ("version = 1\nkvlen = 2", "did you mean 'kv_len'"),
        ("version = 1\n[shedule]\ntile_q = 2", "did you mean 'schedule'"),
        ("version = 1\n[schedule]\ntile_kv = 0", "tile_kv is 0"),
        ("version = 1\ntile_m = 4", "tile_m applies when op is 'matmul'"),
        ("version = 1\nbatch = 2\n[problem]\nbatch = 3", "given twice"),
        ("version = 1\nmachine = 'h1000'", "did you mean 'h100'"),
        ("version = 1\nbatch = 3\nkv_len = [1, 2]", "2 lengths, but batch is 3"),
        ("version = 1\nkv_len = 17\nblock_table = [[1]]", "needs 2 pages"),
        ("version = 1\nkv_len = 17\nblock_table = [[1, 1]]", "different positions"),
        ("version = 1\nseq_len = 2", "did you mean 'kv_len'"),
        ("version = 1\nmodel = 'gpt2'", "--model M --save FILE"),
        ("version = ", "not valid TOML"),
    ],
)
def test_bad_files_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        from_toml(text)


def test_damaged_and_oversized_links_are_refused():
    with pytest.raises(InputError, match="cut short"):
        from_link(to_link(make(batch=500, kv_len="1..9999"))[:-9])
    bomb = urlsafe_b64encode(zlib.compress(b" " * (1 << 25) + b"1")).decode()
    with pytest.raises(InputError, match="damaged"):
        from_link(f"v=1&kv_len=~{bomb}")


_ANY = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(), st.floats(), st.text("0123456789,;.-=:([ken ", max_size=8)
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["block", "x"]), inner),
    max_leaves=4,
)


@given(st.sampled_from(["attention", "matmul"]), st.data())
def test_any_value_is_either_taken_or_refused_as_bad_input(op, data):
    names = st.sampled_from(sorted(fields_for(op).keys() - {"tensors"}) + ["kv_len", "q_len", "batch"] * 9)
    try:
        experiment = make(op=op, **data.draw(st.dictionaries(names, _ANY, max_size=2)))
    except InputError:
        return
    assert from_link(to_link(experiment)) == experiment


def test_flat_names_are_unambiguous():
    own = Experiment.model_fields.keys()
    assert not own & Schedule.model_fields.keys()
    for problem in PROBLEMS.values():
        assert not problem.model_fields.keys() & (own | Schedule.model_fields.keys())


def test_change_keeps_dependent_fields_consistent():
    ragged = make(kv_len="20 3", block_table="5,2;7", tile_q=4)
    assert ragged.problem.batch == 2
    assert ragged.change(tile_kv=8).block_table == ((5, 2), (7,))
    wider = ragged.change(batch=3)
    assert (wider.problem.kv_len, wider.block_table) == ((20, 3, 20), None)
    assert ragged.change(op="matmul") == Experiment(problem=Matmul())
    assert ragged.change(tile_q="auto").schedule == Schedule()
    assert make(dtype="BFloat16").problem.dtype == "bf16"
