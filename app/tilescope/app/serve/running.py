"""The Serve page while it runs a real model. Nothing is fetched or run until the visitor asks."""

import os
from functools import partial
from importlib.util import find_spec
from typing import Any

from tilescope.app.blocks import Block, box, button, entry, group, placeholder, stat, text
from tilescope.app.jobs import Job, Jobs
from tilescope.app.serve import model_views as views
from tilescope.app.serve.replaying import when_done
from tilescope.app.serve.settings import Settings
from tilescope.app.wording import sentence
from tilescope.serving import model_work as work
from tilescope.serving.checkpoint import DEFAULT_CHECKPOINT, INSTALL
from tilescope.serving.sampling import Sampling
from tilescope.serving.session import Frame, Generating
from tilescope.serving.settings import Policy

_VIEWS = {"text": "Text and pool", "formats": "Formats", "layer": "Q, K and V"}
_PROMPTS = (
    "Why does the sea have tides?",
    "Write a short poem about rain.",
    "What is a computer's cache for?",
)
_MOST_PROMPTS = 8
_INVITATIONS = {
    "text": (
        "Press Generate: the answers stream here, while the pool's pages are taken, shared and given back."
    ),
    "formats": (
        "Each cache and weight format scores one text, for its perplexity and its KL divergence from f32."
    ),
    "layer": (
        "Run a text to see the keys and attention weights of any layer, and to open them in the Workbench."
    ),
}


class Running:
    def __init__(self, jobs: Jobs) -> None:
        self.desk, self._jobs = (
            Settings(Generating(max_output=64), Policy(pages=64, page_size=8), Sampling()),
            jobs,
        )
        # Whoever starts the server may name a folder. A visitor may name only a model on the Hub.
        self._own = os.environ.get("TILESCOPE_CHECKPOINT", "")
        self._name, self._prompts, self._text = self._own or DEFAULT_CHECKPOINT, list(_PROMPTS), ""
        self._asked: dict[str, tuple[Any, ...]] = {}  # by view: the function and its arguments
        self._job: Job[Any] | None = None
        self._attempts = 0

    def ask(self) -> None:
        request = self._asked.get(self._tabs()[0])
        self._job = self._jobs.ask(*request) if request else None

    def controls(self) -> list[Block | None]:
        desk, view = self.desk, self._tabs()[0]
        hint = (
            "A Llama, Mistral or Qwen checkpoint on the Hub. For a folder, start tilescope with "
            "TILESCOPE_CHECKPOINT set"
        )
        name = entry(
            "checkpoint", "Checkpoint", self._name, partial(setattr, self, "_name"), hint=hint, wide=True
        )
        if view != "text":
            words = entry(
                "own_text",
                "Text",
                self._text,
                partial(setattr, self, "_text"),
                placeholder="a built-in passage",
                wide=True,
            )
            return [
                group(
                    "Model", name, words, *desk.controls(*["weights"] * (view == "layer"), weights="as saved")
                )
            ]
        prompts = [
            entry(
                f"prompt_{place}", f"Prompt {place + 1}", prompt, partial(self._set_prompt, place), wide=True
            )
            for place, prompt in enumerate([*self._prompts, ""][:_MOST_PROMPTS])
        ]
        policy = desk[Policy]
        drafting = ["draft_tokens", *["draft_weights"] * bool(policy.draft_tokens), "prefix_cache"]
        return [
            group("Prompts", *prompts, *desk.controls("max_output", "samples", "chat")),
            group(
                "Sampling",
                *desk.controls("temperature", *("top_k", "top_p", "seed") * bool(desk[Sampling].temperature)),
            ),
            group("Model", name, *desk.controls("weights", "cache_dtype", weights="as saved")),
            group(
                "Scheduler",
                *desk.controls(
                    "batching", "page_size", "pages", *drafting * (policy.batching == "continuous")
                ),
            ),
            group(
                "More",
                *desk.controls("max_tokens", "max_seqs", "max_context", "result_ttl", "threads"),
                folded=True,
            ),
        ]

    def top(self) -> list[Block | None]:
        job, frame = self._job, self._frame()
        state = "running" if job and job.pending else "done" if job and job.value is not None else "idle"
        label = {"text": "Generate", "formats": "Compare the formats", "layer": "Run the text"}[
            self._tabs()[0]
        ]
        words = (
            f"The first run fetches {self._name} from the Hugging Face Hub. It runs on Tilescope's "
            "kernels, on this CPU."
        )
        if self._name == self._own or job:
            words = f"{self._name}, on Tilescope's kernels."
        if missing := [name for name in ("huggingface_hub", "tokenizers", "jinja2") if not find_spec(name)]:
            words = (
                f"A real model needs {', '.join(missing)}: {INSTALL}, then restart. Replaying a trace "
                "works without it."
            )
        failed = bool(job and job.error)
        line = box(
            "sentence",
            text(sentence(job.error) if job and failed else words, "bad" if failed or missing else "", "why"),
            button("go", label, self._start, style="primary"),
        )
        stats = box("stats", stat("Checkpoint", self._name.rpartition("/")[2], "runs on this CPU"))
        if self._tabs()[0] == "text":
            stats = views.figures(frame)
        return [
            box("summary", stats, line, key="result", state="failed" if failed else state),
            self._tabs()[1],
        ]

    def view(self) -> list[Block | None]:
        view, frame = self._tabs()[0], self._frame()
        if frame:
            return views.text_and_pool(frame)
        if not self._job or self._job.error:
            return [placeholder(_INVITATIONS[view], 300)]
        if view == "layer":
            return when_done(self._job, partial(views.real_layer, self._asked[view][-1], self._start))
        return when_done(self._job, views.formats)

    def _tabs(self) -> tuple[str, Block]:
        return self.desk.option("view", "View", _VIEWS, style="tabs")

    def _frame(self) -> Frame | None:
        job = self._job if self._tabs()[0] == "text" else None
        return job.value or work.frame_in(job.stage) if job else None

    def _set_prompt(self, place: int, prompt: str) -> None:
        self._prompts[place : place + 1] = [prompt] if prompt.strip() else []

    def _start(self, layer: int = 0) -> None:
        desk, view, name = self.desk, self._tabs()[0], self._name.strip()
        model, self._attempts = (
            work.ModelSource(name=name, may_be_folder=name == self._own != ""),
            self._attempts + 1,
        )
        prompts = tuple(self._prompts or _PROMPTS[:1])
        self._jobs.retry()
        self._asked[view] = {
            "text": (
                work.generate,
                model,
                prompts,
                desk[Generating],
                desk[Policy],
                desk[Sampling],
                self._attempts,
            ),
            "formats": (work.quality, model, self._text),
            "layer": (work.real_layer, model, desk[Generating], self._text, layer),
        }[view]
