"""`tilescope tune`: finds the best schedule for an experiment, and exports it."""

import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from tilescope.app.flags import ExperimentFlags, experiment_from
from tilescope.app.terminal import Switch, print_json, progress_bar
from tilescope.app.tune.printout import printout
from tilescope.run.result import run_experiment
from tilescope.spec.errors import InputError
from tilescope.spec.experiment import Experiment
from tilescope.spec.experiment_files import save_experiment
from tilescope.spec.saving import check_writable, save_text
from tilescope.spec.schedule import Schedule
from tilescope.tune import export
from tilescope.tune.search import knob_name
from tilescope.tune.session import own_names, tune_experiment
from tilescope.tune.tuning import Tuning

_Settings = Annotated[list[str] | None, Parameter(negative=(), metavar="NAME=X")]


@Parameter(name="*", group=Group("Search", sort_key=-3))
@dataclass
class SearchFlags:
    """
    Parameters
    ----------
    profile
        The knobs that your kernel has: pypto-mla, triton-matmul, triton-paged, or a TOML file.
    knob
        Keeps a knob to some values: tile_kv=32,64 or BLOCK_M=32..128. page_size and dtype may join the
        search this way. May be repeated. A schedule's own flag, such as --tile-kv 32,64, does the same.
    current
        A knob of your current config, which the winner is compared with. May be repeated.
    candidates
        A CSV file of the schedules to try, one in each row.
    batches
        Batch sizes of a dispatch table, or rows of a matmul: 1,8,32 or 1..64.
    lengths
        Its context lengths: 1k,8k or 512..32k.
    configs
        Most schedules in that table. By default, enough that no bucket loses over 2%.
    budget
        Candidates to measure, or to shortlist. By default, until none is promising.
    timeout
        Seconds after which a candidate has hung [default 60].
    """

    profile: str | None = None
    knob: _Settings = None
    current: _Settings = None
    candidates: Path | None = None
    batches: str | None = None
    lengths: str | None = None
    configs: int | None = None
    budget: int | None = None
    timeout: float | None = None


@Parameter(name="*", group=Group("Measuring", sort_key=-2))
@dataclass
class MeasuringFlags:
    """
    Parameters
    ----------
    function
        Your kernel, as FILE.py:NAME or MODULE:NAME. It takes a problem and a schedule, and returns us.
    command
        Your kernel, as a command that prints us. Words such as {tile_m} are filled in.
    kernel_version
        Samples are reused while this stays the same. By default it follows your kernel's files.
    timings
        A shortlist with its measured_us filled in on the device.
    cluster
        A Dask scheduler's address. Its workers do the measuring.
    session
        A name to keep this search under. Alone, it resumes that search.
    store
        The SQLite file of samples. By default, one in your data folder.
    fresh
        Measure again, whatever the store holds.
    """

    function: str | None = None
    command: str | None = None
    kernel_version: str | None = None
    timings: Path | None = None
    cluster: str | None = None
    session: str | None = None
    store: Path | None = None
    fresh: Switch = False


@Parameter(name="*", group=Group("Export", sort_key=-1))
@dataclass
class ExportFlags:
    """
    Parameters
    ----------
    save
        The experiment with its winning schedule, as TOML.
    table
        The dispatch table, as JSON.
    triton
        A list of triton.Config, as Python.
    pypto
        PyPTO's tile settings, as Python.
    shortlist
        The schedules to time on the device, as CSV.
    results
        Every candidate, as CSV or .parquet.
    report
        One HTML page that opens offline.
    trace
        The winner's timelines, for ui.perfetto.dev.
    """

    save: Path | None = None
    table: Path | None = None
    triton: Path | None = None
    pypto: Path | None = None
    shortlist: Path | None = None
    results: Path | None = None
    report: Path | None = None
    trace: Path | None = None


def tune(
    source: str | None = None,
    /,
    *,
    json: Switch = False,
    search: SearchFlags | None = None,
    measuring: MeasuringFlags | None = None,
    exports: ExportFlags | None = None,
    flags: ExperimentFlags | None = None,
) -> int:
    """Find the best schedule for an experiment, and export it.

    Parameters
    ----------
    source
        An experiment's TOML file or link; a preset: mla-low-latency or mla-high-throughput; or a model.
        Its schedule is the current config. Flags change it.
    json
        Print JSON.
    """
    options = _given(search) | _given(measuring)
    pins = {name: text for name, text in _given(flags).items() if name in Schedule.model_fields}
    current = _settings("--current", options.pop("current", []))
    if knobs := pins | _settings("--knob", options.pop("knob", [])):
        options["knobs"] = knobs
    if exports and exports.table and not options.keys() & {"batches", "lengths", "session"}:
        raise InputError("--table needs buckets; give --batches, --lengths or both")
    if exports and exports.triton and not options.keys() & {"profile", "session"}:
        raise InputError(
            "--triton needs a Triton kernel's knobs; give --profile triton-matmul or triton-paged"
        )
    for path in _given(exports).values():
        check_writable(path)
    experiment = None
    if source or current or _given(flags).keys() - pins.keys() or "session" not in options:
        experiment = experiment_from(source, flags and replace(flags, **dict.fromkeys(pins)))
        experiment = _with_current(experiment, current, options.get("profile"))
    try:
        with progress_bar() as progress:
            tuning = tune_experiment(experiment, progress=progress, **options)
    except KeyboardInterrupt:
        print(
            "tilescope: stopped. The samples are kept, so the same command goes on from here.",
            file=sys.stderr,
        )
        raise
    _export(tuning, exports or ExportFlags())
    if json:
        print_json(tuning.summary())
    else:
        print(printout(tuning))
    return 0 if tuning.ok else 1


def _given(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value is not None} if flags else {}


def _settings(flag: str, texts: list[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    if bare := [name for name, equals, _ in pairs if not equals]:
        raise InputError(f"{flag} {bare[0][:60]!r} needs a value, as in tile_kv=64")
    names = [knob_name(name) for name, _, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{flag} names {twice[0][:60]!r} twice; give it once")
    return {knob_name(name): value for name, _, value in pairs}


def _with_current(experiment: Experiment, current: dict[str, str], profile: str | None) -> Experiment:
    names = own_names(experiment, profile)
    return experiment.change(**{names.get(name, name): text for name, text in current.items()})


def _export(tuning: Tuning, to: ExportFlags) -> None:
    """Without a winner, only what shows why is written."""
    if to.results:
        export.save_results(tuning, to.results)
    if to.report:
        from tilescope.app.tune.report import report_html  # only here, since plotly is slow to import

        save_text(to.report, report_html(tuning))
    if not tuning.ok:
        return
    texts = [
        (to.table, export.dispatch_json),
        (to.triton, export.triton_configs),
        (to.pypto, export.pypto_settings),
        (to.shortlist, export.shortlist_csv),
    ]
    # All are made first, so that a refusal leaves no new file beside an old one.
    for path, text in [(path, text_of(tuning)) for path, text_of in texts if path]:
        save_text(path, text)
    if to.save:
        save_experiment(tuning.best_experiment, to.save)
    if to.trace:
        save_text(to.trace, run_experiment(tuning.best_experiment).to_perfetto())
