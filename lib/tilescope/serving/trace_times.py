"""The times in a trace file: dates as people spell them, and the unit of plain numbers."""

import re
from datetime import date, datetime
from functools import lru_cache

from tilescope.spec.errors import InputError
from tilescope.spec.tables import Table

UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}  # in a second
_UNIX_SECONDS = 1e9, 4e9  # the years 2001 to 2096
_DAY_SECONDS = 86400
_WRITE_ISO = "write it as 2023-11-16 18:15:46.68"
_DATE = re.compile(
    r"(?P<day>.+?)[\sT,]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(:(?P<second>([0-5]\d|60)([.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>(Z|UTC|GMT)?((?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)",
    re.IGNORECASE,
)
_DAY_FORMS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%y %m %d", "%d %m %y", "%m %d %y"),
    *("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y"),
)


class Dates:
    """Reads a column of dates, a part at a time, as seconds from the start of the first row's day."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._forms = list(_DAY_FORMS)  # those that have read every day so far
        self._first_day = ""
        self.zoned: bool | None = None  # whether the dates name their time zone

    @property
    def origin(self) -> date | None:
        return _read_day(self._first_day, self._forms[0])

    def seconds(self, table: Table) -> list[float | None]:
        """None for an empty cell."""
        clocks: list[tuple[str, float] | None] = []
        first_rows: dict[str, int] = {}  # of each day
        for row, cell in enumerate(table.cells(self._column)):
            if not cell:
                clocks.append(None)
                continue
            if not (parts := _DATE.fullmatch(cell[:80])):
                raise self._error(table, row, f"which is not a day and a time; {_WRITE_ISO}")
            if self.zoned is None:
                self.zoned, self._first_day = bool(parts["zone"]), parts["day"]
            if self.zoned != bool(parts["zone"]):
                raise self._error(table, row, "but only some rows name a time zone; give one in all or none")
            first_rows.setdefault(parts["day"], row)
            clocks.append((parts["day"], _seconds_in_day(parts)))
        starts = self._day_starts(table, first_rows)
        return [None if clock is None else starts[clock[0]] + clock[1] for clock in clocks]

    def _day_starts(self, table: Table, first_rows: dict[str, int]) -> dict[str, int]:
        """Whether the day or the month comes first matters only if it changes the time between rows."""
        for day, row in first_rows.items():
            self._forms = [form for form in self._forms if _read_day(day, form)]
            if not self._forms:
                raise self._error(table, row, f"whose day is not one, or is spelt another way; {_WRITE_ISO}")
        starts = {}
        for day, row in first_rows.items():
            gaps = {_day_number(day, form) - _day_number(self._first_day, form) for form in self._forms}
            if len(gaps) > 1:
                raise self._error(table, row, f"with the day or the month first; {_WRITE_ISO}")
            starts[day] = gaps.pop() * _DAY_SECONDS
        return starts

    def _error(self, table: Table, row: int, problem: str) -> InputError:
        return table.error(row, f"{self._column} is {table.cells(self._column)[row][:40]!r}, {problem}")


def _seconds_in_day(parts: re.Match[str]) -> float:
    """In UTC, if the date names a zone."""
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + (12 if parts["half"].upper() == "PM" else 0)
    zone = 60 * int(parts["hours"] or 0) + int(parts["minutes"] or 0)
    minutes = 60 * hour + int(parts["minute"]) - (-zone if parts["sign"] == "-" else zone)
    return 60 * minutes + float((parts["second"] or "0").replace(",", "."))


@lru_cache(maxsize=4096)
def _read_day(day: str, form: str) -> date | None:
    try:
        return datetime.strptime(re.sub(r"[-/.,\s]+", " ", day), form).date()
    except ValueError:
        return None


def _day_number(day: str, form: str) -> int:
    return (_read_day(day, form) or date.min).toordinal()


def unit_of_numbers(column: str, stated: str | None, earliest: float) -> str:
    """The unit that the column's name or its format states, or else the one in which these are Unix times."""
    low, high = _UNIX_SECONDS
    unix = next((unit for unit, count in UNITS.items() if low <= earliest / count < high), None)
    rename = "call the column arrival_s, arrival_ms, arrival_us or arrival_ns"
    if (
        stated
        and unix
        and unix != stated
        and not (column.endswith(f"_{stated}") and UNITS[unix] < UNITS[stated])
    ):
        raise InputError(
            f"{column} should be in {stated}, but {earliest:.0f} is a Unix time in {unix}; {rename}"
        )
    if not (unit := stated or unix):
        raise InputError(f"{column} holds numbers whose unit is not known; {rename}, or give dates")
    return unit
