import re
from itertools import product
from typing import get_args

import numpy as np
import pytest

import tilescope as ts
from tilescope.plan.links import message_width, plan_links
from tilescope.run.execution import execute
from tilescope.run.result import simulate_experiment
from tilescope.sim import get_machine, simulate, simulate_all
from tilescope.sim.timeline import LINK_LANE
from tilescope.spec.devices import Scheme
from tilescope.spec.links import Collective

SMALL = {"op": "devices", "tokens": 29, "hidden": 48, "inner": 60, "heads": 12, "kv_heads": 2, "head_dim": 10}
LARGE = {"op": "devices", "tokens": 8192, "hidden": 16384, "inner": 8192, "machine": "h100"}


def carried_out(problem):
    """The links after the collective, on shards of the right sizes."""
    count, shares = problem.devices, np.reshape(problem.row_shares, (problem.devices, -1))
    links, whole = ts.Links(count, problem.dtype, problem.algorithm), np.ones((problem.rows, problem.width))
    own = [whole[:rows] for rows in shares.sum(axis=1)]
    match problem.collective:
        case "send":
            for source, rows in enumerate(own):
                links.send(rows, source, (source + 1) % count)
        case "broadcast":
            links.broadcast(whole.reshape(-1, message_width(problem)))
        case "all_gather":
            links.all_gather(own)
        case "all_to_all":
            links.all_to_all(own, shares)
        case kind:
            getattr(links, kind)([whole] * count, shares[:, 0])
    return links


@pytest.mark.parametrize("devices", [2, 3, 8])
@pytest.mark.parametrize(
    ("kind", "times"), [("all_reduce", 2), ("reduce_scatter", 1), ("all_gather", 1), ("all_to_all", 1)]
)
def test_bytes_and_rounds_are_the_textbook_ones_for_a_ring(devices, kind, times):
    problem = ts.Transfer(collective=kind, devices=devices, rows=576, width=1 << 10, dtype="bf16")
    held = 576 * 2048 // (devices if kind == "all_to_all" else 1)
    each, sent = times * (devices - 1) * held // devices, carried_out(problem).sent
    assert sent.sum(axis=1).tolist() == [each] * devices
    assert kind == "all_to_all" or (sent == each * np.roll(np.eye(devices), 1, axis=1)).all()
    found = simulate(problem, machine="a100")
    assert found.link_bytes == each
    assert found.predicted_us - found.priced.launch[0] == pytest.approx(
        times * (devices - 1) * 10 + each / 300e3
    )
    assert (found.timeline.start_us + found.timeline.duration_us).max() == pytest.approx(found.predicted_us)


@pytest.mark.parametrize("rows", [1, 2, 13])
@pytest.mark.parametrize("algorithm", ["ring", "direct"])
@pytest.mark.parametrize("kind", ["all_reduce", "broadcast"])
def test_the_few_rows_of_a_decode_step_cost_the_textbook_bytes_too(kind, algorithm, rows):
    fields = {"collective": kind, "algorithm": algorithm, "devices": 8, "rows": rows, "width": 4096}
    found = simulate(ts.Transfer(dtype="bf16", **fields), machine="h100")
    assert found.link_bytes == 2 * 7 / 8 * rows * 4096 * 2
    assert execute(ts.make_experiment(op="transfer", dtype="int8", **fields)).verdict.ok


@pytest.mark.parametrize("algorithm", ["ring", "direct"])
@pytest.mark.parametrize("kind", get_args(Collective))
def test_uneven_shares_are_priced_as_sent_and_mean_what_they_should(kind, algorithm):
    shares = {"all_to_all": (4, 0, 1, 2, 3, 0, 0, 5, 2), "broadcast": None}.get(kind, (12, 0, 5))
    fields = {
        "collective": kind,
        "devices": 3,
        "rows": 17,
        "width": 9,
        "algorithm": algorithm,
        "shares": shares,
    }
    problem = ts.Transfer(dtype="int8", **fields)
    plan, sent = plan_links(problem), carried_out(problem).sent
    assert plan.sent.sum(axis=0).tolist() == sent.sum(axis=1).tolist()
    assert plan.received.sum(axis=0).tolist() == sent.sum(axis=0).tolist()
    for dtype, most in (("f32", 1e-6), ("int8", 0.1)):
        verdict = execute(ts.make_experiment(op="transfer", dtype=dtype, **fields)).verdict
        assert verdict.ok and verdict.total_error < most


def test_meanings_by_hand():
    links, shards = ts.Links(2), [[[1], [2], [3]], [[10], [20], [30]]]

    def flat(results):
        return [result.ravel().tolist() for result in results]

    assert flat(links.all_reduce(shards)) == [[11, 22, 33]] * 2
    assert flat(links.reduce_scatter(shards, [1, 2])) == [[11], [22, 33]]
    assert flat(links.all_gather([[[1]], [[2], [3]]])) == [[1, 2, 3]] * 2
    assert flat(links.all_to_all(shards, [[1, 2], [3, 0]])) == [[1, 10, 20, 30], [2, 3]]
    assert flat(links.broadcast(shards[1], root=1)) == [[10, 20, 30]] * 2


def test_an_int8_ring_rounds_at_every_hop_and_leaves_all_devices_equal():
    shards = np.random.default_rng(0).normal(size=(16, 32, 64))
    shards[:, 0] = 0
    ring, direct = (np.array(ts.Links(16, "int8", how).all_reduce(shards)) for how in ("ring", "direct"))
    assert (ring == ring[0]).all() and (ring[0, 0] == 0).all()
    errors = [(result[0] - shards.sum(axis=0)).std() for result in (ring, direct)]
    assert 0.1 > errors[0] > 1.5 * errors[1] > 0


@pytest.mark.parametrize("scheme", get_args(Scheme))
def test_joined_shards_equal_the_unsharded_layer(scheme):
    chunks = 3 if ts.ShardedLayer(scheme=scheme).uses("chunks") else 1
    experiment = ts.make_experiment(**SMALL, scheme=scheme, devices=6, chunks=chunks, dtype="f32")
    exact, coded, packed = (
        execute(experiment.change(**more)).verdict
        for more in ({}, {"link_dtype": "int8"}, {"dtype": "w4a16"})
    )
    assert exact.ok and coded.ok and packed.ok
    assert exact.total_error < 1e-5 and 1e-3 < coded.total_error < 0.03 * coded.output_size


def test_a_lost_shard_is_caught(monkeypatch):
    send = ts.Links.send
    monkeypatch.setattr(
        ts.Links, "send", lambda self, rows, source, target: send(self, rows, source, target) * (source != 1)
    )
    verdict = execute(ts.make_experiment(**SMALL, link_dtype="int8")).verdict
    assert not verdict.ok and "all_reduce" in verdict.summary


@pytest.mark.parametrize(
    "scheme", ["matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul", "grid"]
)
def test_overlap_pays_and_then_loses(scheme):
    experiment = ts.make_experiment(**LARGE, scheme=scheme)
    whole, some, many = (simulate_experiment(experiment.change(chunks=count)) for count in (1, 4, 64))
    assert whole.hidden_us < 1e-6 and some.predicted_us < 0.9 * whole.predicted_us < 0.9 * many.predicted_us
    assert ts.sweep(experiment, "chunks", [4])[0].predicted_us == pytest.approx(some.predicted_us)
    assert re.search(r"with 63 more like it, takes \d\d+% of the time", many.explanation)
    drawn = some.timeline
    on_link, ends = drawn.lane == drawn.lanes.index(LINK_LANE), drawn.start_us + drawn.duration_us
    assert (drawn.start_us[on_link][1:] >= ends[on_link][:-1] - 1e-6).all()
    assert drawn.end_us == pytest.approx(some.predicted_us)
    begin, end = some.spans["matmul 1"]
    assert (on_link & (drawn.start_us < end) & (ends > begin)).any()


def test_a_long_ring_hides_its_sends():
    found = simulate_experiment(
        ts.make_experiment(model="llama-3.1-8b", layer="devices", scheme="ring", tokens=32768, machine="h100")
    )
    assert found.hidden_us == pytest.approx(found.link_us) and found.error_percent is None


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"devices": 8}, "12 heads and 60 inner columns cannot .* devices may be 1, 2, 4, 6, 12"),
        ({"devices": 3}, "2 KV heads"),
        ({"scheme": "all_gather_matmul", "devices": 8}, "60 outputs"),
        ({"scheme": "grid", "gatherers": 3}, "gatherers may be 1, 2, 4"),
        ({"scheme": "grid", "chunks": 8}, "at least 32"),
        ({"chunks": 2}, "leave it out"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_would(fields, words):
    with pytest.raises(ts.InputError, match=words):
        ts.make_experiment(**SMALL | fields)


@pytest.mark.parametrize("scheme", [scheme for scheme in get_args(Scheme) if scheme != "ring"])
def test_every_count_that_a_refusal_offers_works(scheme):
    refusals = 0
    for devices, gatherers, hidden, inner in product((6, 7, 12), (2, 5), (9, 40), (12, 35)):
        fields = SMALL | {"scheme": scheme, "tokens": 256, "hidden": hidden, "inner": inner}
        fields |= {"devices": devices, "gatherers": gatherers}
        try:
            ts.ShardedLayer(**fields)
        except ts.InputError as error:
            offers, refusals = re.findall(r"(\w+) may be ([\d, ]+)", str(error)), refusals + 1
            assert offers
            fields |= {"gatherers": 1} if "gatherers=1" in str(error) else {}
            for name, counts in offers:
                for count in counts.split(","):
                    ts.ShardedLayer(**fields | {name: int(count)})
    assert refusals


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rows": 8}, "the latency of 14 rounds of messages .* algorithm=direct helps most"),
        ({"rows": 1 << 17}, "the bandwidth of the links .* int8 on the links helps most"),
        ({"rows": 8, "algorithm": "direct", "dtype": "int8"}, "2 rounds .* no other algorithm or format"),
    ],
)
def test_a_collective_is_explained_by_its_messages(fields, words):
    problem = ts.Transfer(collective="all_reduce", devices=8, width=8192, **fields)
    assert re.search(words, simulate(problem, machine="h100").explanation)


def test_a_change_to_one_step_prices_only_that_step():
    experiment = ts.make_experiment(**SMALL, machine="h100")
    before, after = (simulate_experiment(experiment.change(**{"attend.tile_kv": keys})) for keys in (16, 32))
    assert [name for name, step in after.steps.items() if step is not before.steps[name]] == ["attend"]
    slower = get_machine("h100").replace(link_latency_us=50)
    listed = {name: step.problem for name, step in before.steps.items()}
    assert simulate_all(listed, slower).link_us > 4 * simulate_all(listed, "h100").link_us


def test_a_machine_with_no_links_says_so():
    with pytest.raises(ts.InputError, match="link_gbs"):
        simulate(ts.Transfer(collective="send"), machine=get_machine("h100").replace(link_gbs=None))
