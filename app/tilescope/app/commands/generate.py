"""`tilescope generate`: a real model on the kernels, through the same scheduler as a replay."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilescope.app.terminal import Switch, print_json, progress_bar
from tilescope.app.value_flags import value_flags, value_from
from tilescope.app.wording import counted
from tilescope.serving.checkpoint import DEFAULT_CHECKPOINT, open_checkpoint
from tilescope.serving.classes import load_classes
from tilescope.serving.pool import PAGE_STATES
from tilescope.serving.quality import Quality, compare_formats, sample_texts, save_layer
from tilescope.serving.sampling import Sampling
from tilescope.serving.session import Frame, Generating, Session
from tilescope.serving.settings import Policy
from tilescope.spec.errors import InputError
from tilescope.spec.saving import check_writable

if TYPE_CHECKING:
    Flags = Any
else:
    Flags = value_flags("GenerateFlags", {"Model": Generating, "Sampling": Sampling, "Scheduler": Policy})

_PAGE_MARKS = dict(zip(PAGE_STATES, ".o#@", strict=True))
_PAGES_DRAWN = 320


def generate(
    *prompts: str,
    model: str = DEFAULT_CHECKPOINT,
    draft_model: str | None = None,
    classes: str | None = None,
    request_class: str = "",
    quality: Switch = False,
    save_qkv: Path | None = None,
    layer: int | None = None,
    json: Switch = False,
    flags: Flags | None = None,
) -> int:
    """Run a Llama-family checkpoint on the kernels.

    Parameters
    ----------
    prompts
        They are served together.
    model
        A checkpoint's folder, or a Hub name.
    draft_model
        Another checkpoint, to draft when there are draft tokens.
    classes
        A TOML file of request classes, or router for the built-in ones.
    request_class
        The class of these prompts; if not given, each is routed by its length.
    quality
        Report perplexity and KL divergence for each format, on the prompt or on a built-in passage.
    save_qkv
        Write one layer's Q, K and V for the prompt to this .safetensors file, for `tilescope run --tensors`.
    layer
        With --save-qkv: the layer, counted from 0.
    json
        Print JSON.
    """
    how, policy, sampling = (
        value_from(flags, Generating),
        value_from(flags, Policy),
        value_from(flags, Sampling),
    )
    routing = load_classes(classes or "router") if classes or request_class else ()
    for wrong, message in (
        (not (prompts or quality or save_qkv), 'give a prompt, as in: tilescope generate "What is a tide?"'),
        (
            (quality or save_qkv) and len(prompts) > 1,
            "--quality and --save-qkv take one text; put it in quotes",
        ),
        (quality and save_qkv, "give --quality or --save-qkv, not both"),
        (layer is not None and not save_qkv, "--layer needs --save-qkv; leave it out"),
        (draft_model and not (policy.draft_tokens or routing), "--draft-model needs --draft-tokens"),
    ):
        if wrong:
            raise InputError(message)
    if save_qkv:
        check_writable(save_qkv)
    session = Session(open_checkpoint(model), open_checkpoint(draft_model) if draft_model else None)
    passage, calibration = sample_texts()
    if save_qkv or quality:
        tokens = session.text.encode(prompts[0] if prompts else passage)
        with progress_bar() as progress:
            if save_qkv:
                save_layer(session.network(how, progress), tokens, layer or 0, save_qkv)
                found: object = {"saved": str(save_qkv)}
                words = f"Next: tilescope run --tensors {save_qkv}"
            else:
                other = session.text.encode(calibration)
                rows = compare_formats(
                    session.checkpoint, tokens, other, threads=how.threads, progress=progress
                )
                found, words = [*map(asdict, rows)], _quality_table(rows, len(tokens))
        if json:
            print_json(found)
        else:
            print(words)
        return 0

    with progress_bar() as progress:
        frames = session.stream(prompts, how, policy, sampling, routing, request_class, progress)
        frames = chain([next(frames)], frames)  # the weights load before the first
    if json:
        *_, last = frames
        print_json(asdict(last) | {"measured_tokens_per_s": last.tokens_per_s})
    else:
        last = _draw_live(frames) if sys.stdout.isatty() else _print_in_turn(frames)
        print(_closing(last), file=sys.stderr)
    return int(any(answer.reason for answer in last.answers))


def _printable(text: str) -> str:
    """A model's output must not steer the terminal."""
    return "".join(letter for letter in text if letter.isprintable() or letter.isspace())


def _print_in_turn(frames: Iterator[Frame]) -> Frame:
    """Each answer streams once those before it have ended."""
    turn = printed = 0
    for frame in frames:
        for answer in frame.answers[turn:]:
            print(_printable(answer.text[printed:]), end="", flush=True)
            printed = len(answer.text)
            if answer.state in ("waiting", "running", "preempted"):
                break
            turn, printed = turn + 1, 0
            print("\n" * (turn < len(frame.answers)))
    return frame


def _draw_live(frames: Iterator[Frame]) -> Frame:
    from rich.live import Live  # only here, since it is slow to import
    from rich.text import Text

    legend = "  ".join(f"{mark} {state}" for state, mark in _PAGE_MARKS.items())
    with Live(auto_refresh=False) as live:
        for frame in frames:
            marks = "".join(_PAGE_MARKS[PAGE_STATES[state]] for state in frame.page_states[:_PAGES_DRAWN])
            picture = Text(f"Pool of {frame.pages:,} pages   {legend}\n", style="dim")
            picture.append(marks.ljust(min(frame.pages, 64), ".") + "\n")
            for answer in frame.answers:
                picture.append(f"\n[{answer.state}] ", style="bold").append(
                    _printable(answer.text) + "\n", "not dim"
                )
            live.update(picture, refresh=True)
    return frame


def _closing(frame: Frame) -> str:
    def total(name: str) -> int:
        return sum(getattr(answer, name) for answer in frame.answers)

    refusals = dict.fromkeys(
        f"Prompt {one.prompt + 1} was refused: {one.reason}." for one in frame.answers if one.reason
    )
    drafts = f"; {total('accepted'):,} of {total('drafted'):,} draft tokens kept" * bool(total("drafted"))
    speed = (
        f"Measured on this CPU: {total('output_tokens'):,} tokens in {frame.seconds:.2f} s, prompts included "
        f"({frame.tokens_per_s:,.1f} a second); {total('reused_tokens'):,} prompt tokens reused; "
        f"{counted(total('preemptions'), 'preemption')}{drafts}."
    )
    return "\n".join([*refusals, speed])


def _quality_table(rows: list[Quality], tokens: int) -> str:
    layout = "{:8} {:24} {:>6} {:>11} {:>14} {:>15}"
    lines = [f"On {tokens:,} tokens, against f32 weights and cache.", ""]
    lines.append(layout.format("Part", "Format", "Bits", "Perplexity", "KL divergence", "Same top token"))
    for row in rows:
        figures = (
            f"{row.bits:.1f}",
            f"{row.perplexity:.3f}",
            f"{row.kl_divergence:.2g}",
            f"{row.same_top:.1%}",
        )
        lines.append(layout.format(row.part, row.format, *figures))
    return "\n".join(lines)
