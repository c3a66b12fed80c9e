"""Numbers and names as the pages write them."""

import math
import re

from tilescope.sim.explain import format_us
from tilescope.spec.machine import Machine


def time_text(us: float | None) -> str:
    return "–" if us is None else micro(format_us(us))


def micro(sentence: str) -> str:
    """The library keeps to ASCII, for terminals."""
    return re.sub(r"(?<=\d) us\b", " µs", sentence)


def bytes_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1)) // 10), 5)
    scaled = size / 1024**power
    return f"{scaled:,.{0 if scaled >= 100 else 1}f}".removesuffix(".0") + f" {' KMGTP'[power]}iB".replace(
        " iB", "B"
    )


def error_text(error: float | None) -> str:
    return "–" if error is None else "0" if error == 0 else f"{error:.1e}".replace("e-0", "e-")


def share_text(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def span_text(span: range) -> str:
    return f"{span.start:,}" if len(span) <= 1 else f"{span.start:,}–{span.stop - 1:,}"


def machine_text(machine: Machine) -> str:
    return "this CPU" if machine.name == "cpu" else machine.name


def sentence(words: str) -> str:
    """Ends a message. Its first word may be a field's name, so that stays as it is."""
    return micro(words) + "." * (not words.endswith((".", "?", "…")))
