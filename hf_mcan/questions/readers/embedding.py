"""Pictures that came inside their table go to a file as they are read, so that memory does not grow with them."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .source import Embedded

if TYPE_CHECKING:
    from datasets import Features
    from datasets.arrow_writer import ArrowWriter


def temporary_writer(features: "Features | None") -> tuple["ArrowWriter", str]:
    """And its file, which `datasets` removes when the program ends."""
    from datasets.arrow_writer import ArrowWriter
    from datasets.fingerprint import get_temporary_cache_files_directory

    path = str(Path(get_temporary_cache_files_directory(), f"{uuid.uuid4().hex}.arrow"))
    return ArrowWriter(features=features, path=path, writer_batch_size=64), path


class PictureFile:
    def __init__(self) -> None:
        self.writer: Any = None
        self.count = 0
        self.last: object = {}

    def add(self, picture: bytes | str | None) -> Embedded:
        if self.writer is None:
            from datasets import Features, Image

            self.writer, self.path = temporary_writer(Features({"image": Image()}))
        cell = {"bytes": picture, "path": None} if isinstance(picture, bytes) else {"bytes": None, "path": picture}
        if cell != self.last:  # as it is for each turn of a chat
            self.writer.write({"image": cell})
            self.count = self.count + 1
            self.last = cell
        return Embedded(self.count - 1)

    def close(self) -> Any:
        """A `Dataset` with the column `image`."""
        from datasets import Dataset

        self.writer.finalize()
        return Dataset.from_file(self.path)
