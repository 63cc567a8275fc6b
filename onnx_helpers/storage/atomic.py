"""Replacing a model's files so that a whole model is there at every moment."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from .files import replace_file


class Staging:
    """Temporary files beside `path`. Those that were not published are removed when the block ends."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._folder = os.path.dirname(path)
        self._temporary: list[str] = []
        self._mode: int | None = None

    def __enter__(self) -> "Staging":
        if not os.path.isdir(self._folder or os.curdir):
            raise OSError(errno.ENOENT, f"the folder {self._folder!r} does not exist")
        if os.path.exists(self._path):
            if not os.path.isfile(self._path):
                raise OSError(errno.EISDIR, "it is a folder or a device, not a file")
            if not os.access(self._path, os.W_OK):
                raise OSError(errno.EACCES, "permission denied, as the file is read-only")
            self._mode = stat.S_IMODE(os.stat(self._path).st_mode)
        return self

    def __exit__(self, *exception: object) -> None:
        for name in self._temporary:
            with suppress(OSError):
                os.remove(name)

    def _new_name(self) -> str:
        self._temporary.append(os.path.join(self._folder, f".oh-{os.urandom(6).hex()}.tmp"))
        return self._temporary[-1]

    def write(self, chunks: Iterable[bytes]) -> str:
        """Write a temporary file with the permissions of the old model, and return its name."""
        name = self._new_name()
        with open(name, "xb", buffering=1 << 16) as file:
            if self._mode is not None:
                with suppress(OSError):  # some file systems have no permissions
                    os.chmod(name, self._mode)
            file.writelines(chunks)
        return name

    def publish(self, model: str) -> None:
        """Put a temporary file in the model's place."""
        replace_file(model, self._path)

    def publish_pair(self, data: str, data_path: str, model: str) -> None:
        """Put temporary data at a free path, and then the model that reads it in its place."""
        try:
            os.replace(data, data_path)
            self.publish(model)
        finally:
            if os.path.exists(model):
                self._temporary.append(data_path)

    def rename_data(self, old: str, new: str, model: str) -> bool:
        """Move the published data, and publish the `model` that reads it there. In between it has both names.

        Where that cannot be done, as without hard links, the model stays whole under the `old` name.
        """
        link = self._new_name()
        try:
            with suppress(OSError):
                os.link(old, link)
                replace_file(link, new)
                self.publish(model)
        finally:
            moved = not os.path.exists(model)
            if moved:
                self._temporary.append(old)
            elif os.path.exists(new) and os.path.samefile(old, new):  # onnx refuses data that has two names
                self._temporary.append(new)
        return moved
