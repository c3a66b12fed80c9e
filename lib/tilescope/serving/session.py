"""A real model for people: text in, text out, and a picture of the pool after each step."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilescope.run.progress import Progress, quiet
from tilescope.serving.checkpoint import Checkpoint
from tilescope.serving.classes import STANDARD, RequestClass, class_named, route
from tilescope.serving.engine import Engine, Generation
from tilescope.serving.network import Network
from tilescope.serving.sampling import Sampling
from tilescope.serving.settings import Policy
from tilescope.serving.text import Text
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.formats import FormatName
from tilescope.spec.limits import MAX_LENGTH, MAX_THREADS
from tilescope.spec.problem import MatmulFormat
from tilescope.spec.value import Value, knob

_SEEDS = 1 << 63


class Generating(Value):
    max_output: int = knob(96, "An answer is cut at this length", unit="tokens", ge=1, le=MAX_LENGTH)
    samples: int = knob(1, "Answers to each prompt, which share its pages", ge=1, le=1024)
    chat: bool = knob(True, "A prompt is a user's message, in the checkpoint's chat template")
    weights: MatmulFormat | None = knob(None, "Format of the weights; the checkpoint's own if not given")
    cache_dtype: FormatName = knob("f32", "Number format of the KV cache")
    draft_weights: MatmulFormat = knob("w8a8", "Format of the draft, which by default is the same checkpoint")
    threads: int | None = knob(None, "Threads of the C kernels; all cores if not given", ge=1, le=MAX_THREADS)


@dataclass(frozen=True)
class Answer:
    prompt: int  # its place among the prompts
    text: str
    state: str  # waiting, running or preempted; then length, stop, cached or refused
    reason: str  # why it was refused
    prompt_tokens: int
    reused_tokens: int
    output_tokens: int
    drafted: int
    accepted: int
    preemptions: int
    pages: list[int]  # its block table


@dataclass(frozen=True)
class Frame:
    """How things stand after a step. `seconds` is measured, and counts only the steps."""

    steps: int
    seconds: float
    answers: list[Answer]
    pages: int
    page_states: list[int]  # places in PAGE_STATES, of the pages used so far

    @property
    def tokens_per_s(self) -> float:
        made = sum(answer.output_tokens for answer in self.answers if answer.state != "cached")
        return made / self.seconds if self.seconds else 0.0


class Session:
    """Keeps the weights, and while the settings stay the same also the engine with its caches."""

    def __init__(self, checkpoint: Checkpoint, draft: Checkpoint | None = None) -> None:
        self.checkpoint, self._draft = checkpoint, draft or checkpoint
        self._networks: dict[tuple[object, ...], Network] = {}
        self._engine: tuple[object, Engine] | None = None

    @cached_property
    def text(self) -> Text:
        return Text(self.checkpoint)

    def network(self, how: Generating, progress: Progress = quiet, draft: bool = False) -> Network:
        weights = how.draft_weights if draft else how.weights
        if (key := (draft, weights, how.threads)) not in self._networks:
            self._networks = {
                other: network for other, network in self._networks.items() if other[0] != draft
            }
            checkpoint = self._draft if draft else self.checkpoint
            self._networks[key] = Network(checkpoint, weights, how.threads, progress, quantised_head=draft)
        return self._networks[key]

    def stream(
        self,
        prompts: Sequence[str],
        how: Generating,
        policy: Policy,
        sampling: Sampling,
        classes: Sequence[RequestClass] = (),
        class_name: str = "",
        progress: Progress = quiet,
    ) -> Iterator[Frame]:
        """The n-th prompt's seed is `sampling.seed` + n. A class sets all but its model and its context."""
        if class_name and class_named(classes, class_name) == len(classes):
            raise InputError(f"no class {class_name!r}; {suggest(class_name, [one.name for one in classes])}")
        encoded = [self.text.encode(prompt, how.chat) for prompt in prompts]
        places = route([class_name], [0] * len(prompts), [len(tokens) for tokens in encoded], classes)
        routed = [(*classes, STANDARD)[place] for place in places]
        drafts = [found.drafts(policy) for found in routed]
        engine = self._engine_for(how, policy, any(drafts), progress)
        generations = []
        for number, (tokens, found) in enumerate(zip(encoded, routed, strict=True)):
            temperature = sampling.temperature if found.temperature is None else found.temperature
            own = sampling.replace(seed=(sampling.seed + number) % _SEEDS, temperature=temperature)
            most, samples = min(how.max_output, found.max_output), max(how.samples, found.samples)
            made = engine.submit(tokens, most, own, samples=samples, draft_tokens=drafts[number])
            generations += [(number, generation) for generation in made]
        steps, seconds = 0, 0.0
        while True:
            answers = [self._answer(*numbered) for numbered in generations]
            yield Frame(steps, seconds, answers, engine.scheduler.pool.pages, engine.scheduler.pool.states())
            if not engine.busy:
                return
            start = time.perf_counter()
            engine.step()
            steps, seconds = steps + 1, seconds + time.perf_counter() - start

    def _engine_for(self, how: Generating, policy: Policy, drafts: bool, progress: Progress) -> Engine:
        network, draft = self.network(how, progress), self.network(how, progress, True) if drafts else None
        key = network, draft, how.cache_dtype, policy
        # An engine that is still busy was stopped half way.
        if not self._engine or self._engine[0] != key or self._engine[1].busy:
            self._engine = key, Engine(network, policy, how.cache_dtype, draft)
        return self._engine[1]

    def _answer(self, prompt: int, generation: Generation) -> Answer:
        sequence = generation.sequence
        state = "running" if sequence.tables else "preempted" if generation.preemptions else "waiting"
        return Answer(
            prompt,
            self.text.decode(generation.tokens, bool(generation.finish)),
            generation.finish or state,
            generation.reason,
            sequence.prompt,
            sequence.reused or 0,
            len(generation.tokens),
            generation.drafted,
            generation.accepted,
            generation.preemptions,
            list(sequence.tables[0]) if sequence.tables else [],
        )
