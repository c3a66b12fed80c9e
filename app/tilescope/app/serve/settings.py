"""Settings that are changed by name, and their controls. A change that is refused changes nothing."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from tilescope.app.blocks import Block, choice
from tilescope.app.controls import field_control
from tilescope.spec.errors import InputError, suggest
from tilescope.spec.field_text import from_text, to_text
from tilescope.spec.value import Value

_Value = TypeVar("_Value", bound=Value)
_LABELS = {
    "max_tokens": "Token budget",
    "max_seqs": "Batch limit",
    "max_context": "Longest request",
    "result_ttl": "Result cache",
    "draft_tokens": "Draft length",
    "host_us": "Host time a step",
    "load": "Load, times",
    "rate": "Arrivals",
    "prompt_tokens": "Median prompt",
    "output_tokens": "Median output",
    "prefix_tokens": "System prompt",
    "prefixes": "System prompts",
    "device_hour": "Device-hour",
    "api_input": "API input, 1M",
    "api_output": "API output, 1M",
    "ttft_ms": "First token within",
    "tpot_ms": "Each token within",
    "percentile": "For this share",
    "max_error": "Error at most",
    "sweep_requests": "Requests replayed",
    "requests_per_day": "Requests a day",
    "max_output": "Answer limit",
    "chat": "Chat template",
}
_STOPS: dict[str, list[float]] = {
    "page_size": [2**power for power in range(11)], "max_seqs": [2**power for power in range(11)],
    "max_tokens": [2**power for power in range(5, 16)], "load": [2.0**power for power in range(-4, 7)],
    "draft_tokens": list(range(9)), "acceptance": [tenth / 10 for tenth in range(11)],
    "temperature": [fifth / 5 for fifth in range(11)],
}  # fmt: skip


class Settings:
    """Values whose fields are set by name, from controls and links; and each view's own choices."""

    def __init__(self, *values: Value) -> None:
        self._values = {type(value): value for value in values}
        self._starts = dict(self._values)
        self.options: dict[str, Any] = {}

    def __getitem__(self, kind: type[_Value]) -> _Value:
        value = self._values[kind]
        assert isinstance(value, kind)
        return value

    def change(self, **fields: Any) -> None:
        if fields.get("batching") == "static":
            fields.setdefault("draft_tokens", 0)
        changes: dict[type[Value], dict[str, Any]] = {}
        for name, given in fields.items():
            kind = self._owner(name)
            read = from_text(name, kind.model_fields[name], given) if isinstance(given, str) else given
            changes.setdefault(kind, {})[name] = read
        self._values |= {kind: self._values[kind].replace(**changed) for kind, changed in changes.items()}

    def changed(self) -> dict[str, str]:
        return {
            name: to_text(found)
            for kind, value in self._values.items()
            for name, found in value
            if found != getattr(self._starts[kind], name)
        }

    def controls(self, *names: str, **automatic: Any) -> Iterable[Block]:
        for name in names:
            kind = self._owner(name)
            value, on = getattr(self._values[kind], name), partial(self._set, name)
            block = field_control(name, kind.model_fields[name], value, on, automatic=automatic.get(name))
            block.fields["label"] = _LABELS.get(name, block.fields["label"])
            if name.endswith(("_ms", "_us")):  # the field's name holds its unit, but our label does not
                block.fields["unit"] = name[-2:].replace("u", "µ")
            if isinstance(value, float):
                block.fields["value"] = f"{value:.10g}"
            if stops := _STOPS.get(name):
                block.fields.update(
                    stops=stops, position=min(range(len(stops)), key=lambda at: abs(stops[at] - value))
                )
            yield block

    def option(self, key: str, label: str, labels: Mapping[str, str], **look: Any) -> tuple[str, Block]:
        """By default the first."""
        value = self.options[key] if self.options.get(key) in labels else next(iter(labels))
        return value, choice(key, label, labels, value, partial(self.options.__setitem__, key), **look)

    def _set(self, name: str, given: Any) -> None:
        self.change(**{name: given})

    def _owner(self, name: str) -> type[Value]:
        owners = {field: kind for kind in self._values for field in kind.model_fields}
        if name not in owners:
            raise InputError(f"unknown key {name[:60]!r}: {suggest(name, owners)}")
        return owners[name]
