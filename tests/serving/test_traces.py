import json
import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tilescope.serving import trace_files, trace_frames, trace_rows
from tilescope.serving.classes import load_classes, parse_classes, route
from tilescope.serving.keys import block_page_keys
from tilescope.serving.settings import Policy
from tilescope.serving.trace_files import read_trace
from tilescope.serving.workload import Workload, generate_trace
from tilescope.spec.errors import InputError

PLAIN = "arrival_s,input_tokens,output_tokens\n"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


def objects(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def mooncake(timestamp, input_length, output_length, hash_ids=(), **more):
    return {
        "timestamp": timestamp,
        "input_length": input_length,
        "output_length": output_length,
        "hash_ids": list(hash_ids),
        **more,
    }


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "trace").write_bytes(text.encode())
        return read_trace(tmp_path / "trace", "trace")

    return read_text


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("plain", PLAIN + "10,1200,3\n11.5,40,7\n"),
        (
            "plain",
            "\ufeffMy trace\r\n\r\nOutput tokens;Arrival_S;Input Tokens\r\n3;10;1200\r\n;;\r\n7;11,5;40",
        ),
        (
            "azure",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.6805900,1200,3\n2023-11-17 "
            "00:00:01.1805900,40,7\n",
        ),
        (
            "azure",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-12 00:00:00+00:00,1200,3\n"
            "2024-05-12T02:00:01.5+02:00,40,7\n",
        ),
        (
            "burstgpt",
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
            "5,ChatGPT,1200,3,1203,Conversation log\n6,GPT-4,9,0,9,API log\n6.5,GPT-4,40,7,47,API log\n",
        ),
        (
            "azure",
            "Timestamp;Context Tokens;Generated Tokens\n11/12/2023 23:59:59;1200;3\n11/13/2023 "
            "00:00:00,5;40;7\n",
        ),
        ("mooncake", objects(mooncake(1000, 1200, 3, [0, 1, 2]), mooncake(2500, 40, 7, [3]))),
        ("bailian", "\ufeff\n" + objects(mooncake(1, 1200, 3, chat_id=1), mooncake(2.5, 40, 7, chat_id=2))),
    ],
)
def test_each_format_gives_the_same_requests(read, format, text):
    trace = read(text)
    assert (trace.format, trace.failed) == (format, format == "burstgpt")
    assert (trace.arrivals.tolist(), trace.prompts.tolist(), trace.outputs.tolist()) == (
        [0, 1.5],
        [1200, 40],
        [3, 7],
    )


def test_rows_may_come_in_any_order(read):
    trace = read(objects(mooncake(900, 600, 1, [1, 2]), mooncake(400, 20, 2, [7]), mooncake(650, 30, 3)))
    assert (trace.arrivals.tolist(), trace.lines.tolist()) == ([0, 0.25, 0.5], [2, 3, 1])
    assert (trace.prompts.tolist(), trace.outputs.tolist()) == ([20, 30, 600], [2, 3, 1])
    assert [trace.blocks_of(request).tolist() for request in range(3)] == [[7], [], [1, 2]]


@pytest.mark.parametrize(("more", "reusable"), [({}, 512 + 600), ({"chat_id": 1}, 16 + 32)])
def test_only_leading_blocks_that_came_earlier_in_the_file_are_reusable(read, more, reusable):
    ids = [[1, 2, 2], [1, 9, 2], [8, 1], [1, 2], []]
    assert (
        read(objects(*(mooncake(9 - n, 600, 1, row, **more) for n, row in enumerate(ids)))).reusable_tokens()
        == reusable
    )


def test_the_reusable_tokens_of_mooncake_synthetic(reference_data):
    trace = read_trace(reference_data / "traces" / "mooncake_synthetic.jsonl")
    assert (trace.reusable_tokens(), trace.prompts.sum()) == (39_852_661, 61_194_628)


def test_a_page_of_a_trace_is_known_by_every_block_up_to_its_end():
    def keys(*blocks):
        return block_page_keys(np.array(blocks), 6, 17, 4)

    assert len(set(keys(1, 2, 3))) == 4
    assert [ours == theirs for ours, theirs in zip(keys(1, 2, 3), keys(1, 5, 3), strict=True)] == [True] + [
        False
    ] * 3
    assert not set(keys(1, 2, 3)) & set(keys(2, 1, 3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "0,1,1\n\n1,many,1\n", "line 4: input_tokens is 'many'"),
        (PLAIN + "0,1,1\n1,-5,1\n", "line 3: it has -5 and 1 tokens"),
        (PLAIN + "nan,1,1\n", "line 2: arrival_s is 'nan'"),
        (PLAIN + "# a note\n#DIV/0!,1,1\n", "line 3: arrival_s is '#DIV/0!'"),
        (PLAIN + "0,1\n", "line 2: output_tokens is empty"),
        (PLAIN + "0,1.5,1\n", "line 2: input_tokens is '1.5'"),
        (
            PLAIN.replace(",", ";") + "825;1;1\n1.235;1;1\n",
            "line 3: arrival_s is '1.235', whose '.' may part",
        ),
        ("timestamp,input_tokens,output_tokens\n5,1,1\n", "whose unit is not known"),
        (PLAIN + "1700000000000,1,1\n", "is a Unix time in ms"),
        (
            AZURE + "2024-01-02 10:00Z,1,1\n2024-01-02 10:01,1,1\n",
            "line 3: .* only some rows name a time zone",
        ),
        (objects(mooncake(0, 4096, 1, range(256))), "too many hash_ids for blocks of 512"),
        (PLAIN, "holds no requests"),
        ("", "has no header"),
        ("arrival_s,input_tokens\n0,1\n", "no column output_tokens"),
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1\n",
            "line 3: timestamp is '02/02/2024 10:00', with the day or the month first",
        ),
        (objects(mooncake(0, 1, 1)) + '{"timestamp": 1,', "line 2: it is not one whole JSON object"),
        (objects(mooncake(0, 1, 1), {"timestamp": 1, "input_length": 2}), "line 2: output_length is empty"),
        (objects(mooncake(0, True, 1)), "line 1: input_length is 'True'"),
        (objects(mooncake(0, float("nan"), 1)), "line 1: input_length is 'nan'"),
        (objects(mooncake(float("nan"), 1, 1)), "line 1: timestamp is 'nan'"),
        (objects(mooncake(0, 1, 1, ["a"])), "line 1: hash_ids"),
        ("[{}]", "JSON array"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_long_trace_is_read_in_parts_and_kept_small(read, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "_PART_CHARACTERS", 1000)
    text = "A title\n" + PLAIN + "".join(f"{row / 4},{row + 1},2\n" for row in range(5000))
    with pytest.raises(InputError, match="line 5003: "):
        read(text + "0,x,1\n")
    read(text)
    tracemalloc.start()
    trace, peak = read_trace(tmp_path / "trace"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert trace.lines.tolist() == list(range(3, 5003))
    assert trace.prompts.tolist() == list(range(1, 5001))
    assert peak < 80 * len(trace)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%d %b %Y %X",
    ],
)
def test_dates_are_read_alike_in_the_first_part_and_in_later_ones(read, monkeypatch, form):
    monkeypatch.setattr(trace_files, "_PART_CHARACTERS", 600)
    seconds = list(range(0, 200_000, 3001))
    times = [(datetime(2023, 12, 30, 22) + timedelta(seconds=gap)).strftime(form) for gap in seconds]
    rows = [f"{time},5,6\r\n" + "\r\n" * (row == 40) for row, time in enumerate(times)]
    trace = read(AZURE + "".join(rows))
    assert trace.arrivals.tolist() == seconds
    assert trace.lines[[0, 40, 41, -1]].tolist() == [2, 42, 44, len(rows) + 2]


def test_parquet_is_read_as_its_text_is(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_frames, "_FIRST_ROWS", 2)
    times = [datetime(2024, 5, 12, 23, 59, 58) + timedelta(seconds=1.25 * row) for row in range(5)]
    frame = pl.DataFrame({"TIMESTAMP": times, "Context Tokens": range(1, 6), "Generated Tokens": 7})
    frame.write_parquet(tmp_path / "trace")
    trace = read_trace(tmp_path / "trace")
    assert (trace.arrivals.tolist(), trace.prompts.tolist()) == ([0, 1.25, 2.5, 3.75, 5], [1, 2, 3, 4, 5])
    (tmp_path / "trace").write_bytes(b"PAR1 cut short")
    with pytest.raises(InputError, match="as Parquet"):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    ("module", "limit", "text", "message"),
    [
        (trace_files, "MAX_TRACE_BYTES", PLAIN, "the limit for this kind of file"),
        (trace_rows, "MAX_REQUESTS", PLAIN + "0,1,1\n" * 4, "over 3 requests"),
        (trace_rows, "MAX_BLOCK_IDS", objects(mooncake(0, 2048, 1, range(4))), "over 3 hash_ids"),
    ],
)
def test_a_trace_past_a_limit_is_refused(read, monkeypatch, module, limit, text, message):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(InputError, match=message):
        read(text)


def test_the_busiest_stretch_is_by_tokens_and_rounds_of_a_trace_share_nothing(read):
    rows = zip([0, 1, 2, 10, 12, 14, 30], [9, 9, 9, 600, 600, 600, 9], strict=True)
    busiest = read(objects(*(mooncake(1000 * at, prompt, 1, [1]) for at, prompt in rows))).busiest(3)
    assert (busiest.lines.tolist(), busiest.reusable_tokens()) == ([4, 5, 6], 1024)
    shared = busiest.dealt(2)
    assert (shared.lines.tolist(), shared.arrivals.tolist()) == ([4, 6, 5], [0, 4, 8])
    assert shared.blocks[0] == shared.blocks[1] != shared.blocks[2]
    twice = busiest.repeated(6)
    assert twice.arrivals.tolist() == [0, 2, 4, 6, 8, 10]
    assert twice.blocks[2] == twice.blocks[0] != twice.blocks[3] == twice.blocks[5]


def test_a_request_is_routed_by_name_then_by_length():
    classes = load_classes("router")
    chosen = route(["", "Mail Summary", "unknown"], [0, 0, 1, 2], [256, 257, 10, 10], classes)
    assert chosen.tolist() == [3, 4, 1, 3]
    assert [(found.max_output, found.temperature, found.drafts(Policy())) for found in classes] == [
        (64, 0.1, 5), (256, 0.3, 0), (512, 0.2, 0), (32, 0.7, 5),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[class]]\nname = "a"', "version = 1"),
        ('version = 1\n[[class]]\nname = "a"\nmax_outputs = 3', "class 1: unknown key 'max_outputs'"),
        ('version = 1\n[[class]]\nname = "a"\n[[class]]\nname = "A"', "two classes have one name"),
        ('version = 1\n[[class]]\nname = "a"\nmodel = "./config.json"', "must be a preset here"),
        ("version = ", "end of document"),
    ],
)
def test_a_bad_class_file_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_classes(text.encode(), "classes.toml")


def test_a_generated_workload_has_the_shares_that_were_asked_for():
    trace = generate_trace(Workload(requests=4000, rate=50), load_classes("router"), seed=1)
    assert np.bincount(trace.classes).tolist() == [1000] * 4
    assert trace.arrivals[-1] == pytest.approx(80, rel=0.05)
    assert trace.reusable_tokens() == 256 * (4000 - 4)
    repeating = generate_trace(Workload(requests=4000, repeats=0.25, prefix_tokens=0))
    assert repeating.reusable_tokens() / repeating.prompts.sum() == pytest.approx(0.25, abs=0.03)
