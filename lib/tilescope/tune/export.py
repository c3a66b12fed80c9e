"""A tuning as the files that ship it. Each function returns the file's text."""

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from tilescope.sim import resolve
from tilescope.spec.errors import InputError
from tilescope.spec.field_text import to_text
from tilescope.spec.saving import save_bytes
from tilescope.spec.schedule import Schedule
from tilescope.tune.device_timings import SHORTLIST, shortlist, shortlist_rows
from tilescope.tune.outcome import Outcome
from tilescope.tune.tuning import Tuning

_LAUNCH_OPTIONS = ("num_warps", "num_stages")
_PASS_OPTIONS = {"l1_reuse": "cube_l1_reuse_setting", "n_buffer": "cube_nbuffer_setting"}
_TRITON_CONFIGS = 4  # for one problem


def dispatch_json(tuning: Tuning) -> str:
    """`ts.load_dispatch_table` reads it. Each bucket also has the kernel's own parameter names."""
    if tuning.table is None:
        raise InputError("there is no dispatch table; give batches or lengths to tune one")
    return json.dumps(tuning.table.model_dump(exclude_none=True), indent=1) + "\n"


def is_triton(tuning: Tuning) -> bool:
    return any(knob.name in _LAUNCH_OPTIONS for knob in tuning.main.target.knobs.values())


def is_pypto(tuning: Tuning) -> bool:
    return tuning.best is not None and tuning.best.pipeline == "dispatched"


def triton_configs(tuning: Tuning) -> str:
    """The table's schedules; or the winner and its ties. After a simulation, the likeliest rivals."""
    main = _with_winner(tuning)
    if not is_triton(tuning):
        raise InputError("a triton.Config list needs a Triton profile, such as triton-matmul or triton-paged")
    if tuning.table:
        schedules = [bucket.schedule for bucket in tuning.table.buckets]
    elif tuning.is_measured:
        schedules = main.ties[:_TRITON_CONFIGS]
    else:
        schedules = [
            main.ties[0],
            *(each for each in shortlist(main, _TRITON_CONFIGS) if each != main.current),
        ]
    lines = [_heading(tuning), "import triton", "", "configs = ["]
    for schedule in dict.fromkeys(schedules):
        parameters = main.target.parameters(schedule)
        launch = "".join(f", {name}={parameters.pop(name)}" for name in _LAUNCH_OPTIONS if name in parameters)
        lines.append(f"    triton.Config({parameters!r}{launch}),")
    return "\n".join([*lines, "]", ""])


def pypto_settings(tuning: Tuning) -> str:
    """For each operation: the arguments of set_cube_tile_shapes, set_vec_tile_shapes and set_pass_options."""
    main = _with_winner(tuning)
    if not is_pypto(tuning):
        raise InputError("PyPTO tile settings need a PyPTO profile, such as pypto-mla")
    if tuning.table:
        pairs = zip(tuning.outcomes, tuning.table.buckets, strict=True)
        tiles: dict[Any, Any] = {
            outcome.case.bucket: _pypto(outcome, each.schedule) for outcome, each in pairs
        }
    else:
        outcomes = tuning.outcomes if tuning.is_layer else [main]
        tiles = {
            each.case.step or each.problem.op: _pypto(each, each.ties[0]) for each in outcomes if each.ties
        }
    lines = [
        _heading(tuning),
        "# A cube tile is [m, k, n], each as [L0, L1]: pypto.set_cube_tile_shapes(*tile).",
        "# A vector tile is [rows, columns]: pypto.set_vec_tile_shapes(*tile).",
        "# Before an operation: pypto.set_pass_options(**pass_options).",
        "tiles = {",
    ]
    for name, settings in tiles.items():
        lines += [
            f"    {name!r}: {{",
            *(f"        {key!r}: {value!r}," for key, value in settings.items()),
            "    },",
        ]
    return "\n".join([*lines, "}", ""])


def _pypto(outcome: Outcome, schedule: Schedule) -> dict[str, Any]:
    tile: Any = resolve(outcome.problem, schedule, outcome.machine)
    options = {"pass_options": {name: {-1: getattr(tile, field)} for field, name in _PASS_OPTIONS.items()}}
    if outcome.problem.op == "matmul":
        m, n, k = tile.l0
        return {"cube": [[m, tile.tile_m], [k, tile.tile_k], [n, tile.tile_n]]} | options
    if outcome.problem.op != "attention":
        return {"vector": [tile.tile_m, tile.tile_n]}
    settings = {"blockSize": tile.tile_kv, outcome.target.name_of("tile_q"): tile.tile_q}
    for field in ("c1", "v1", "c2", "v2"):
        sizes = list(getattr(tile, field))
        settings[outcome.target.name_of(field)] = (
            sizes if len(sizes) == 2 else [sizes[:2], sizes[2:4], sizes[4:]]
        )
    return settings | options


def shortlist_csv(tuning: Tuning) -> str:
    """`budget` schedules of each case, and its current config, to time on the device."""
    rows = [
        row for each in tuning.outcomes for row in shortlist_rows(each, tuning.search.budget or SHORTLIST)
    ]
    last = ["parameters", "predicted_us", "measured_us"]
    names = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in last]
    text = io.StringIO()
    writer = csv.DictWriter(text, names + last, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def results_frame(tuning: Tuning) -> Any:
    """A polars DataFrame of every candidate. Of its texts, only a reason is the user's, and ours opens it."""
    import polars  # only here, since it is slow to import

    rows = []
    for outcome in tuning.outcomes:
        for each in outcome.candidates():
            knobs = {name: getattr(each.schedule, name) for name in outcome.ranking.space.values}
            rows.append(
                {"case": outcome.case.label, "status": each.status, "current": each.is_current}
                | {
                    name: to_text(value) if isinstance(value, tuple) else value
                    for name, value in knobs.items()
                }
                | {"predicted_us": each.predicted_us, "measured_us": each.measured_us}
                | {"samples": each.samples, "reason": each.reason or None}
            )
    times = dict.fromkeys(("predicted_us", "measured_us"), polars.Float64)
    return polars.DataFrame(
        rows, schema_overrides=times | {"reason": polars.String}, infer_schema_length=None
    )


def save_results(tuning: Tuning, path: str | os.PathLike[str]) -> None:
    """As Parquet if the name ends in .parquet, or else as CSV."""
    frame, content = results_frame(tuning), io.BytesIO()
    (frame.write_parquet if Path(path).suffix.lower() == ".parquet" else frame.write_csv)(content)
    save_bytes(path, content.getvalue())


def _with_winner(tuning: Tuning) -> Outcome:
    if not tuning.main.ties:
        raise InputError("no candidate worked, so there is no winner to export")
    return tuning.main


def _heading(tuning: Tuning) -> str:
    return f"# Tuned by Tilescope for {tuning.profile.name}. Times were {' '.join(tuning.times.split())}."
