"""Whole numbers and lengths as people type them: one, a pasted list, or a seeded distribution."""

import re

from tilescope.spec.errors import InputError, suggest
from tilescope.spec.limits import MAX_BATCH, MAX_LENGTH

DISTRIBUTIONS = {"uniform": "lowest, highest", "normal": "mean, deviation", "lognormal": "median, sigma"}

_NUMBER = re.compile(r"(-?\d[\d_]{0,24}(?:\.\d{0,24})?(?:e\+?\d{1,2})?)([km]?)", re.ASCII)
_CALL = re.compile(r"([a-z]+)\s*\(([^()\[\]]*)\)")
_WRAPPER = re.compile(r"^\w+\s*=|[\w.]*(?:tensor|array|int\d+)(?=\()|\b(?:dtype|device)\s*=[^,)]*")
_SUFFIXES = {"": 1, "k": 1 << 10, "m": 1 << 20}


def parse_integer(name: str, text: str) -> int:
    """Reads 4096, 4_096, 4096.0 or 4k, where k is 1024. `name` is for the message."""
    match = _NUMBER.fullmatch(text.strip().lower())
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text.strip()):
        raise InputError(f"{name}: {text.strip()[:40]!r} may have thousands separators; write digits alone")
    if match and re.fullmatch(r"-?\d+", digits := match[1].replace("_", "")):
        return int(digits) * _SUFFIXES[match[2]]
    if match and (number := float(digits) * _SUFFIXES[match[2]]).is_integer():
        return int(number)
    raise InputError(f"{name}: {text.strip()[:40]!r} is not a whole number, such as 4096 or 4k")


def split_list(text: str) -> list[str]:
    """The items of a list as Python, NumPy, PyTorch, JSON, a spreadsheet or a person writes it."""
    bare = _WRAPPER.sub(" ", text.strip("\ufeff \t\r\n").lower())
    return re.findall(r"[^\s,;|()\[\]{}'\"]+", bare)


def parse_lengths(name: str, text: str, batch: int, seed: int = 0, lowest: int = 1) -> int | tuple[int, ...]:
    """One length, or one for each sequence. A distribution draws `batch` of them, none under `lowest`."""
    text = text.strip("\ufeff \t\r\n").lower()
    if span := re.fullmatch(r"(\w+) ?(?:\.\.|-|–) ?(\w+)", text):
        text = f"uniform({span[1]}, {span[2]})"
    call = _CALL.fullmatch(text)
    if call and call[1] not in ("tensor", "array"):
        return _draw(name, call[1], split_list(call[2]), batch, seed, lowest)
    items = split_list(text)
    if not 0 < len(items) <= MAX_BATCH:
        raise InputError(f"{name} has {len(items)} lengths; give from 1 to {MAX_BATCH}")
    if "..." in items:
        raise InputError(f"{name} was printed with '...' in place of some lengths; paste all of them")
    _refuse_thousands(name, text, items, batch)
    lengths = tuple(parse_integer(name, item) for item in items)
    return lengths if len(lengths) > 1 or text.endswith("]") else lengths[0]


def _refuse_thousands(name: str, text: str, items: list[str], batch: int) -> None:
    """Is 32,768 one length or two? A leading zero, a power of two, or mixed separators suggest one."""
    grouped = re.findall(r"(?<![\d,.])\d{1,3}(?:[, ]\d{3})+(?![\d,])", text)
    padded = any(re.fullmatch(r"0\d\d", item) for item in items) or re.search(r"\d\.\d{3}(?![\de])", text)
    round_number = any(int(re.sub("[, ]", "", number)[:20]).bit_count() == 1 for number in grouped)
    one_per_line = "\n" in text and any("," in number for number in grouped)
    if padded or ((round_number or one_per_line) and len(items) != batch):
        raise InputError(
            f"{name}: {text[:40]!r} may have thousands separators; write numbers without them, "
            "as in 32768, and a list with a comma and a space, as in 32, 768"
        )


def _draw(name: str, kind: str, texts: list[str], batch: int, seed: int, lowest: int) -> tuple[int, ...]:
    if kind not in DISTRIBUTIONS:
        raise InputError(f"{name}: unknown distribution {kind!r}; {suggest(kind, DISTRIBUTIONS)}")
    matches = [match for match in map(_NUMBER.fullmatch, texts) if match]
    numbers = [float(match[1].replace("_", "")) * _SUFFIXES[match[2]] for match in matches]
    valid = len(texts) == len(numbers) == 2 and 0 <= min(numbers) <= max(numbers) <= MAX_LENGTH
    if not valid or (kind == "uniform" and numbers[0] > numbers[1]):
        raise InputError(f"{name}: write {kind}({DISTRIBUTIONS[kind]}), with numbers from 0 to {MAX_LENGTH}")
    import numpy as np  # only here, since `tilescope model` needs none of it

    first, second = numbers
    rng = np.random.default_rng([seed, *name.encode()])
    if kind == "uniform":
        drawn = rng.integers(int(first), int(second), batch, endpoint=True).astype(float)
    elif kind == "normal":
        drawn = rng.normal(first, second, batch)
    else:
        drawn = first * np.exp(rng.normal(0, second, batch).clip(max=40))
    return tuple(drawn.round().clip(lowest, MAX_LENGTH).astype(int).tolist())
