"""One SQLite file that holds every sample and every session. Several processes may share it."""

import fcntl
import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from platformdirs import user_data_path

from tilescope.spec.errors import InputError, suggest

VERSION = 1
_APPLICATION = int.from_bytes(b"Tile")
_BUSY_SECONDS = 60.0
_TABLES = (
    """CREATE TABLE subjects (
        id INTEGER PRIMARY KEY, problem TEXT NOT NULL, kernel_version TEXT NOT NULL, cpu TEXT NOT NULL)""",
    "CREATE INDEX subjects_by_key ON subjects (problem, kernel_version, cpu)",
    """CREATE TABLE samples (
        subject INTEGER NOT NULL REFERENCES subjects, phase TEXT NOT NULL, schedule TEXT NOT NULL,
        repeat INTEGER NOT NULL, time_us REAL, reason TEXT NOT NULL, storage_error REAL, seconds REAL,
        session TEXT NOT NULL, taken_at REAL NOT NULL, PRIMARY KEY (subject, phase, schedule, repeat))""",
    """CREATE TABLE sessions (
        name TEXT PRIMARY KEY, experiment TEXT NOT NULL, search TEXT NOT NULL, own_kernel INTEGER NOT NULL,
        state TEXT NOT NULL, summary TEXT NOT NULL, updated_at REAL NOT NULL)""",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


@dataclass(frozen=True)
class Sample:
    """One timing of one schedule, or the reason why there is none."""

    time_us: float | None
    reason: str = ""
    storage_error: float | None = None  # what the formats lost; None if the output was not checked
    seconds: float = 0.0  # that it took to get, which for a user's kernel may be mostly start-up


@dataclass(frozen=True)
class Session:
    name: str
    experiment: str  # TOML
    search: str  # JSON
    own_kernel: bool  # it timed the user's kernel, which is not stored
    state: str  # "unfinished" or "finished"
    summary: str
    updated_at: float


def default_store() -> Path:
    return Path(os.environ.get("TILESCOPE_STORE") or user_data_path("tilescope") / "tuning.sqlite")


class Store:
    """A subject is a problem, timed with one version of a kernel on one CPU. Subjects share no samples."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or default_store()).expanduser().resolve()
        self._locks, self._turn = self.path.with_name(f"{self.path.name}-locks"), threading.Lock()
        with self._reporting():
            if not path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self.path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._set_up()
            except BaseException:
                self._database.close()
                raise

    def subject(self, problem: str, kernel_version: str, cpu: str, fresh: bool = False) -> int:
        """With `fresh`, the samples so far are kept but no longer used."""
        key, where = (problem, kernel_version, cpu), "WHERE problem = ? AND kernel_version = ? AND cpu = ?"
        insert = "INSERT INTO subjects (problem, kernel_version, cpu) SELECT ?, ?, ?"
        self._run(f"{insert} WHERE ? OR NOT EXISTS (SELECT 1 FROM subjects {where})", *key, fresh, *key)
        return int(self._run(f"SELECT max(id) FROM subjects {where}", *key)[0][0])

    def samples(self, subject: int, phase: str) -> dict[str, list[Sample]]:
        """By schedule, in the order of their repeats."""
        found: dict[str, list[Sample]] = {}
        query = "SELECT schedule, time_us, reason, storage_error, seconds FROM samples"
        for schedule, *sample in self._run(
            f"{query} WHERE subject = ? AND phase = ? ORDER BY repeat", subject, phase
        ):
            found.setdefault(schedule, []).append(Sample(*sample))
        return found

    def phases(self, subject: int) -> list[tuple[str, str]]:
        """Each phase with each of its schedules, in the order of their first samples."""
        query = "SELECT phase, schedule FROM samples WHERE subject = ? AND repeat = 0 ORDER BY rowid"
        return self._run(query, subject)

    def add(self, subject: int, phase: str, schedule: str, repeat: int, sample: Sample, session: str) -> None:
        """It is on disk on return. Only a failure is ever replaced, by a second try."""
        self._run(
            """INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
            time_us = excluded.time_us, reason = excluded.reason, storage_error = excluded.storage_error,
            seconds = excluded.seconds, session = excluded.session, taken_at = excluded.taken_at
            WHERE time_us IS NULL""",
            subject, phase, schedule, repeat, sample.time_us, sample.reason, sample.storage_error,
            sample.seconds, session, time.time(),
        )  # fmt: skip

    def save_session(self, session: Session) -> None:
        self._run("INSERT OR REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)", *vars(session).values())

    def sessions(self) -> list[Session]:
        """The latest first."""
        return [Session(*row) for row in self._run("SELECT * FROM sessions ORDER BY updated_at DESC")]

    def session(self, name: str) -> Session:
        sessions = {session.name: session for session in self.sessions()}
        if name not in sessions:
            known = suggest(name, list(sessions)[:8]) if sessions else "it has none yet"
            raise InputError(f"{self.path} has no session {name[:60]!r}: {known}")
        return sessions[name]

    @contextmanager
    def turn(self, name: object, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Held by one process at a time. The system frees it if that process is killed."""
        with self._reporting():
            self._locks.mkdir(exist_ok=True)
            file = (self._locks / digest(str(name))[:2]).open("a")
        with file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    waiting()
                    time.sleep(0.02)
            yield

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _set_up(self) -> None:
        def is_new() -> bool:
            return not self._run("SELECT 1 FROM sqlite_master LIMIT 1")

        if is_new():
            with self.turn("set-up"):
                if is_new():
                    self._run("PRAGMA journal_mode = WAL")
                    self._database.executescript(f"BEGIN IMMEDIATE; {'; '.join(_TABLES)}; COMMIT")
        if self._run("PRAGMA application_id")[0][0] != _APPLICATION:
            raise InputError(f"{self.path} is a database, but not a Tilescope store; name another file")
        if (version := self._run("PRAGMA user_version")[0][0]) != VERSION:
            raise InputError(f"{self.path} has format {version}, and this release reads {VERSION}; upgrade")
        self._run("PRAGMA synchronous = NORMAL")  # a commit outlives the process without waiting for the disk

    def _run(self, statement: str, *values: Any) -> list[Any]:
        with self._turn, self._reporting():
            return self._database.execute(statement, values).fetchall()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise InputError(f"cannot use {self.path} as a store: {error}; name another file") from None


def digest(*parts: str | bytes) -> str:
    joined = b"\0".join(part if isinstance(part, bytes) else part.encode(errors="replace") for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]
