"""What is replayed on: a model, a machine and a server's settings; and the pool that fits."""

from typing import Any

from tilescope.plan.tiling import Ints
from tilescope.serving.classes import STANDARD, RequestClass
from tilescope.serving.settings import MAX_PAGES, Prices, Serving
from tilescope.serving.step import ServedModel
from tilescope.sim import get_machine
from tilescope.spec.errors import InputError
from tilescope.spec.limits import MAX_LENGTH
from tilescope.spec.machine import Machine
from tilescope.spec.models import Model
from tilescope.spec.value import Value, knob

_GIB = 1 << 30
_RUNTIME_BYTES = 1 << 29  # assumed: the driver's context, libraries' workspaces and captured graphs


class Scenario(Value):
    """What a trace is replayed on. Each model that the classes name gets replicas of its own."""

    model: Model
    machine: Machine | str = knob("h100", "The machine that is simulated")
    serving: Serving = knob(Serving(), "The server's settings")
    prices: Prices = knob(Prices(), "Of a device, and of the API to compare with")
    classes: tuple[RequestClass, ...] = knob((), "Request classes")
    draft_model: Model | None = knob(None, "Drafts for the main model, on the same device")

    @property
    def speculates(self) -> bool:
        return any(found.drafts(self.serving) for found in (*self.classes, STANDARD))

    def change(self, **settings: Any) -> "Scenario":
        """A copy with some of the server's settings changed."""
        return self.replace(serving=self.serving.replace(**settings))

    def served(self, model: Model) -> ServedModel:
        serving = self.serving
        return ServedModel(
            model, serving.weights, serving.cache_dtype, serving.page_size, serving.tensor_parallel
        )

    def draft_for(self, model: Model) -> ServedModel | None:
        return self.served(self.draft_model) if self.draft_model and model == self.model else None

    def page_bytes(self, model: Model) -> int:
        """Of one page in all layers, on one device, with a draft model's."""
        return self.serving.page_size * sum(served.bytes_per_token for served in self._resident(model))

    def weight_bytes(self, model: Model) -> int:
        """On one device, with a draft model's."""
        return sum(served.weight_bytes for served in self._resident(model))

    def settings_for(self, model: Model, lengths: Ints) -> Serving:
        """The settings with the pool and the context filled in. `lengths` are those of the requests."""
        serving = self.serving
        if not (pages := serving.pages or self.pages_that_fit(model)):
            raise InputError(
                f"{model.name} leaves no room for a page of {serving.page_size:,} tokens on "
                f"{get_machine(self.machine, measure=False).name}: of the {self._allowed_bytes / _GIB:,.1f} "
                f"GiB allowed, its weights take {self.weight_bytes(model) / _GIB:,.1f} and its activations "
                f"{self._activation_bytes(model) / _GIB:,.1f}. Use smaller weights such as w4a16, a larger "
                "machine or tensor_parallel, or give pages to size the pool yourself"
            )
        context = serving.max_context or min(model.max_context or MAX_LENGTH, MAX_LENGTH)
        if serving.batching == "static" and not serving.max_context:
            context = int(lengths[lengths <= min(context, pages * serving.page_size + 1)].max(initial=2))
        return serving.replace(pages=pages, max_context=max(context, 2))

    def pages_that_fit(self, model: Model) -> int:
        left = self._allowed_bytes - self.weight_bytes(model) - self._activation_bytes(model) - _RUNTIME_BYTES
        return min(max(0, int(left // self.page_bytes(model))), MAX_PAGES)

    @property
    def _allowed_bytes(self) -> float:
        return self.serving.memory_share * get_machine(self.machine, measure=False).memory_gib * _GIB

    def _activation_bytes(self, model: Model) -> int:
        """An estimate: a few 16-bit rows for each token of a step, and two float32 copies of the logits."""
        widest = max(n for name, (n, _) in self.served(model).model.matmuls.items() if name != "lm_head")
        rows = 2 * self.serving.max_tokens * (4 * model.hidden_size + 2 * widest)
        return rows + 2 * 4 * self.serving.max_seqs * (model.vocab_size or 0)

    def _resident(self, model: Model) -> list[ServedModel]:
        return [served for served in (self.served(model), self.draft_for(model)) if served]
