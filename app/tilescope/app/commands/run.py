"""`tilescope run`: one experiment, checked and timed here and simulated on its machine."""

from pathlib import Path

from tilescope.app.flags import ExperimentFlags, experiment_from
from tilescope.app.terminal import Switch, print_json, progress_bar
from tilescope.spec.saving import check_writable, save_text


def run(
    source: str | None = None,
    /,
    *,
    json: Switch = False,
    save: Path | None = None,
    trace: Path | None = None,
    flags: ExperimentFlags | None = None,
) -> int:
    """Run, check and simulate one experiment.

    tilescope run --model llama-3.1-8b --batch 8 --kv-len 4k --machine h100
    tilescope run --m 16 --n 4096 --k 4096 --dtype w4a16 --tile-n 64

    Parameters
    ----------
    source
        An experiment's TOML file or link; a preset: mla-low-latency or mla-high-throughput; or a model.
        Flags change it.
    json
        Print JSON.
    save
        Write the experiment to this TOML file.
    trace
        Write the simulated and the measured timeline to this file, for ui.perfetto.dev.
    """
    for path in filter(None, (save, trace)):
        check_writable(path)
    experiment = experiment_from(source, flags)

    # Only here, so that neither --help nor a refusal waits for them.
    from tilescope.app.commands.run_report import report
    from tilescope.run.result import run_experiment
    from tilescope.spec.experiment_files import save_experiment

    with progress_bar() as progress:
        result = run_experiment(experiment, progress)
    if save:
        save_experiment(experiment, save)
    if trace:
        save_text(trace, result.to_perfetto())
    if json:
        print_json(result.summary())
    else:
        print(report(result))
    return 0 if result.ok else 1
