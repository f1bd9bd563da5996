"""Moving a finished corpus into place, without overwriting anything but a corpus that megalm wrote.

The proof of ownership is the sidecar, PREFIX.meta.json, whose checksums describe the files beside it. While
the files are being swapped no sidecar describes them all, so a journal lists the checksums of both the old
and the new files. After a kill, the journal shows that whatever is left belongs to megalm.
"""

import hashlib
import json
import os
from pathlib import Path

from data_utils.errors import DataError
from data_utils.indexed.pair import (
    BIN,
    IDX,
    PROMPTS,
    SIDECAR,
    TOKENIZER,
    Sidecar,
    beside,
    sample,
    sample_digest,
)
from data_utils.remote import AnyPath

# In the order of publishing. The index comes last, because without it the other files are not a corpus.
_SUFFIXES = (BIN, PROMPTS, TOKENIZER, SIDECAR, IDX)
_JOURNAL_FORMAT = "megalm-corpus-journal"
_TOKENIZER_MANIFEST = "megalm_tokenizer.json"
# Sidecars of version 0.1.0 hold no checksum of the tokenizer's folder. These are the files that it saved.
_UNRECORDED_TOKENIZER_FILES = {
    f"{folder}{name}"
    for folder in ("", "text/")
    for name in (_TOKENIZER_MANIFEST, "tokenizer.json", "tokenizer.model", "tokenizer_config.json")
}


def output_paths(prefix: Path) -> list[Path]:
    """Every path that writing a corpus at `prefix` replaces or deletes."""
    return [beside(prefix, suffix) for suffix in _SUFFIXES]


def check_replaceable(prefix: Path) -> None:
    """Raise DataError if anything at the corpus's paths cannot be shown to be megalm's own."""
    journal = _read_journal(prefix)
    described = _described_by_sidecar(prefix)
    foreign = [
        path
        for path in output_paths(prefix)
        if path.is_symlink() or (path.exists() and path not in described and checksum(path) not in journal)
    ]
    if foreign:
        them = "them" if len(foreign) > 1 else "it"
        raise DataError(
            f"Writing the corpus {prefix} would replace {', '.join(map(str, foreign))}. megalm did not write "
            f"{them}, or something has changed {them} since. Choose another output, or move {them} away."
        )


def check_not_an_output(inputs: list[AnyPath], prefix: Path) -> None:
    """Raise DataError if writing the corpus would replace one of these files, by whatever name or link."""
    # With a separator at the end, one comparison finds both an output itself and what lies inside it.
    outputs = tuple(f"{path.parent.resolve() / path.name}/" for path in output_paths(prefix) if path.exists())
    if not outputs:
        return
    for path in inputs:
        if isinstance(path, Path) and f"{os.path.realpath(path)}/".startswith(outputs):
            raise DataError(
                f"{path} is an input too, and writing the corpus {prefix} would replace it. "
                "Choose another output."
            )


def publish(draft: Path, prefix: Path) -> None:
    """Move the corpus at `draft` to `prefix`. What it replaces ends up in the draft's folder."""
    check_replaceable(prefix)
    for path in filter(Path.is_file, output_paths(draft)):
        _sync(path)
    old_and_new = filter(Path.exists, [*output_paths(prefix), *output_paths(draft)])
    journal = draft.with_name("journal")
    content = {"format": _JOURNAL_FORMAT, "checksums": [checksum(path) for path in old_and_new]}
    journal.write_text(json.dumps(content), encoding="ascii")
    _sync(journal)
    os.replace(journal, _journal_path(prefix))

    for suffix in (IDX, PROMPTS, TOKENIZER):
        if beside(prefix, suffix).exists():
            os.replace(beside(prefix, suffix), draft.with_name(f"replaced{suffix}"))
    for suffix in _SUFFIXES:
        if beside(draft, suffix).exists():
            os.replace(beside(draft, suffix), beside(prefix, suffix))
    _journal_path(prefix).unlink()


def checksum(path: Path) -> str:
    """A digest of a file's size and a sample of its bytes, or of all the files in a folder."""
    if path.is_dir():
        content = json.dumps([(name, checksum(path / name)) for name in _files_in(path)]).encode()
    elif path.is_file():
        content = f"{path.stat().st_size} bytes".encode() + sample(path)
    else:
        content = b"neither a file nor a folder"
    return hashlib.sha256(content).hexdigest()


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _described_by_sidecar(prefix: Path) -> list[Path]:
    """Return the corpus's paths whose content matches its sidecar."""
    tokens, prompts, tokenizer, sidecar_path, index = output_paths(prefix)
    try:
        sidecar = Sidecar.read(sidecar_path) if sidecar_path.is_file() else None
    except DataError:
        return []
    if sidecar is None:
        return []
    described = [sidecar_path]
    if tokens.is_file() and index.is_file() and sample_digest(prefix) == sidecar.sample_digest:
        described += [tokens, index]
    if sidecar.has_prompts and prompts.is_file() and prompts.stat().st_size == 8 * sidecar.documents:
        described.append(prompts)
    if tokenizer.is_dir() and _is_saved_tokenizer(tokenizer, sidecar):
        described.append(tokenizer)
    return described


def _is_saved_tokenizer(folder: Path, sidecar: Sidecar) -> bool:
    if sidecar.tokenizer_checksum is not None:
        return checksum(folder) == sidecar.tokenizer_checksum
    if sidecar.tokenizer is None or not _UNRECORDED_TOKENIZER_FILES.issuperset(_files_in(folder)):
        return False
    try:
        manifest = json.loads((folder / _TOKENIZER_MANIFEST).read_bytes())
        return bool(manifest["fingerprint"] == sidecar.tokenizer.fingerprint)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _journal_path(prefix: Path) -> Path:
    return prefix.with_name(f".{prefix.name}.megalm-journal")


def _read_journal(prefix: Path) -> list[str]:
    """The checksums that an interrupted `publish` recorded."""
    path = _journal_path(prefix)
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        if content["format"] == _JOURNAL_FORMAT:
            return list(content["checksums"])
    except (ValueError, KeyError, TypeError):
        pass
    raise DataError(f"Writing the corpus {prefix} would replace {path}, which megalm did not write. Move it.")


def _sync(path: Path) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())
