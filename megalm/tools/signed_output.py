"""Output files that carry their own checksum in a comment, which later proves that megalm may replace them."""

import hashlib
import re
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors, replace_file


class SignedOutput:
    """The PNG, PDF, SVG or HTML file that `megalm COMMAND` writes. Any other file at its path is refused at once.

    `is_older_output` recognises a file from a version that signed nothing.
    """

    def __init__(
        self, path: Path, command: str, is_older_output: Callable[[Path, bytes], bool] | None = None
    ) -> None:
        self._path = path
        self._format = path.suffix.lower().removeprefix(".")
        self._signature = f"Drawn by megalm {command}, sha256 ".encode()
        self._is_older_output = is_older_output
        self._refuse_other_file()

    def write(self, content: bytes) -> None:
        self._refuse_other_file()  # Reading a long run takes time, in which a file may have appeared.
        with disk_errors(UserError, f"{self._path} cannot be written"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path.resolve(), self._signed(content))

    def _refuse_other_file(self) -> None:
        with disk_errors(UserError, f"{self._path} cannot be written"):
            if (self._path.exists() or self._path.is_symlink()) and not self._is_own():
                raise UserError(
                    f"{self._path} exists, and megalm did not draw it, or it has been changed since. "
                    "Choose another --output, or move that file away."
                )

    def _is_own(self) -> bool:
        if not self._path.is_file():
            return False
        content = self._path.read_bytes()
        if signatures := re.findall(self._signature + b"[0-9a-f]{64}", content):
            return self._signed(content.replace(self._comment(signatures[-1]), b"")) == content
        return self._is_older_output is not None and self._is_older_output(self._path, content)

    def _signed(self, content: bytes) -> bytes:
        comment = self._comment(self._signature + hashlib.sha256(content).hexdigest().encode())
        if self._format == "png":
            offset = content.rfind(b"\0\0\0\0IEND")
        elif self._format == "pdf":
            offset = content.rfind(b"startxref")  # The byte offsets that a PDF records all lie before this.
        else:
            offset = len(content)
        return content[:offset] + comment + content[offset:]

    def _comment(self, text: bytes) -> bytes:
        if self._format == "png":
            return png_chunk(b"tEXt", b"Comment\0" + text)
        return b"% " + text + b"\n" if self._format == "pdf" else b"<!-- " + text + b" -->\n"


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
