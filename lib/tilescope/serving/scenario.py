"""What is replayed on: a model, a machine and a server's settings; and the pool that fits."""

from typing import Any

from tilescope.plan.tiling import Ints
from tilescope.serving.classes import RequestClass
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
    """Each model that the classes name gets a device of its own, of the same kind."""

    model: Model
    machine: Machine | str = knob("h100", "The machine that is simulated")
    serving: Serving = knob(Serving(), "The server's settings")
    prices: Prices = knob(Prices(), "Of a device, and of the API to compare with")
    classes: tuple[RequestClass, ...] = knob((), "Request classes")
    draft_model: Model | None = knob(None, "Drafts for the main model, on the same device")

    @property
    def speculates(self) -> bool:
        drafts = self.serving.draft_tokens
        return self.serving.batching == "continuous" and bool(
            drafts or any(one.drafts(0) for one in self.classes)
        )

    def change(self, **settings: Any) -> "Scenario":
        return self.replace(serving=self.serving.replace(**settings))

    def served(self, model: Model) -> ServedModel:
        serving = self.serving
        return ServedModel(
            model, serving.weights, serving.cache_dtype, serving.page_size, serving.tensor_parallel
        )

    def draft_for(self, model: Model) -> ServedModel | None:
        return self.served(self.draft_model) if self.draft_model and model == self.model else None

    def settings_for(self, model: Model, lengths: Ints) -> Serving:
        """With the pool and the context filled in. `lengths` are those of the requests to come."""
        serving = self.serving
        pages = serving.pages or self._pages_that_fit(model)
        context = serving.max_context or min(model.max_context or MAX_LENGTH, MAX_LENGTH)
        if serving.batching == "static" and not serving.max_context:
            context = int(lengths[lengths <= min(context, pages * serving.page_size + 1)].max(initial=2))
        return serving.replace(pages=pages, max_context=max(context, 2))

    def _pages_that_fit(self, model: Model) -> int:
        serving, machine = self.serving, get_machine(self.machine, measure=False)
        resident = [served for served in (self.served(model), self.draft_for(model)) if served]
        weights = sum(served.weight_bytes for served in resident)
        widest = max(n for name, (n, _) in resident[0].model.matmuls.items() if name != "lm_head")
        activations = 2 * serving.max_tokens * (4 * model.hidden_size + 2 * widest)
        logits = 2 * 4 * serving.max_seqs * (model.vocab_size or 0)
        allowed = serving.memory_share * machine.memory_gib * _GIB
        page_bytes = serving.page_size * sum(served.bytes_per_token for served in resident)
        pages = int((allowed - weights - activations - logits - _RUNTIME_BYTES) // page_bytes)
        if pages < 1:
            raise InputError(
                f"{model.name} leaves no room for a cache on {machine.name}: its weights take "
                f"{weights / _GIB:,.1f} GiB of the {allowed / _GIB:,.1f} GiB allowed. Use smaller weights "
                "such as w4a16, a larger machine or tensor_parallel, or give pages to size the pool yourself"
            )
        return min(pages, MAX_PAGES)
