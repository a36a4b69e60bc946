"""Where `predict` keeps its answers as it goes, so that a job that is stopped goes on from there."""

import heapq
import json
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ..support.files import StrPath
from ..support.outputs import claimed
from ..support.runtime import agreed, gathered, is_main_process, process_index, wait_for_everyone

FOLDER = ".hf-mcan/{}.unfinished"  # beside the output
TABLES = """
    CREATE TABLE IF NOT EXISTS parts (digest TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS rows (row INTEGER, part TEXT, entry TEXT, PRIMARY KEY (row, part)) WITHOUT ROWID;
"""


class Journal:
    """Each process writes a SQLite file of its own, a part of the job at a time.

    A part is known by a digest of all that its answers depend on, so one from another model or other data is not used.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = folder / f"{process_index()}.sqlite"
        with self._opened(self.file) as database:
            database.executescript(TABLES)
        wait_for_everyone()
        self.finished = {digest for file in self._files() for [digest] in self._query(file, "SELECT digest FROM parts")}
        self.used: set[str] = set()
        wait_for_everyone()

    def has(self, part: str) -> bool:
        """Also notes that the part belongs to this job."""
        self.used.add(part)
        return part in self.finished

    def add(self, part: str, entries: Iterable[tuple[int, dict]]) -> None:
        """Each row's number, with what is kept of it."""
        rows = [(row, part, json.dumps(entry)) for row, entry in entries]
        with self._opened(self.file) as database, database:
            database.executemany("INSERT INTO rows VALUES (?, ?, ?)", rows)
            database.execute("INSERT INTO parts VALUES (?)", [part])

    def gather(self) -> None:
        """Wait until every process has done its share."""
        self.used = set(gathered(list(self.used)))

    def __iter__(self) -> Iterator[dict]:
        """The entries in the order of their rows."""
        files = (self._query(file, "SELECT row, part, entry FROM rows ORDER BY row") for file in self._files())
        return (json.loads(entry) for _, part, entry in heapq.merge(*files) if part in self.used)

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("*.sqlite"))

    def _query(self, file: Path, query: str) -> Iterator[tuple]:
        with self._opened(file) as database:
            if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'rows'").fetchone():  # or it was killed first
                yield from database.execute(query)

    @contextmanager
    def _opened(self, file: Path) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(file, timeout=60)) as database:
                yield database
        except sqlite3.DatabaseError as error:
            raise OSError(f"Cannot use {file}: {error}. Free some space, or delete it to start again.") from error


@contextmanager
def journal_for(output: StrPath | None) -> Iterator[Journal]:
    """It is deleted once the job has ended well. A job with no output cannot go on later."""
    with ExitStack() as stack:
        if output is None:
            folder = Path(agreed(stack.enter_context(tempfile.TemporaryDirectory())))
        else:
            folder = Path(output).resolve().parent / FOLDER.format(Path(output).name)
        with claimed(folder, output):
            folder.chmod(0o700)  # it holds the user's questions
            yield Journal(folder)
            wait_for_everyone()
            if is_main_process():
                for file in folder.glob("*.sqlite*"):
                    file.unlink()
