"""Preparing a corpus shard by shard, so that a kill loses little and a job array can share the work."""

import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike

from data_utils.errors import DataError
from data_utils.indexed import CorpusWriter, checked_dtype, writable_prefix
from data_utils.indexed.corpus import IndexedCorpus, recorded_files, summarize_corpus
from data_utils.preparation.batches import Batch, Batcher, Encoded, write_shard
from data_utils.preparation.cutting import Encoder
from data_utils.preparation.encoding import DocumentEncoder
from data_utils.preparation.inputs import (
    Input,
    check_unchanged,
    digest,
    file_names_of,
    find_inputs,
    label,
    let_stamps_settle,
    reading_key,
    shards_of,
)
from data_utils.preparation.locks import disk_errors, locked
from data_utils.preparation.outputs import check_output, discard_corpus, parts_folder
from data_utils.preparation.progress import progress_bar
from data_utils.preparation.workers import encode_in_order, worker_count
from data_utils.readers import Inputs, ReadOptions, file_format, open_source, read_records
from data_utils.remote import AnyPath, remote_session

_log = logging.getLogger(__name__)

_WORTH_WORKERS_BYTES = 2**22  # Smaller inputs are done before the workers would have started.


@remote_session()
def prepare(
    inputs: Inputs,
    prefix: str | Path,
    tokenizer: Encoder,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    append_eod: bool = True,
    prepend_bos: bool = False,
    special_tokens: str = "auto",
    prompt_encoding: str = "joined",
    workers: int | None = None,
    progress: bool = False,
    dtype: DTypeLike | None = None,
    job: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Tokenize raw files into an indexed corpus, PREFIX.bin and PREFIX.idx. Return its counts as JSON data.

    The inputs may include prepared corpora. Calling it again after a kill reuses the finished shards. `workers`
    is the number of tokenizer processes: by default one for each core, and 0 tokenizes in this process. With
    `job=(i, n)`, only share i of n is tokenized, counting from 0. The same call without `job` then merges the shares.

    `append_eod`, `prepend_bos`, `special_tokens` and `prompt_encoding` are the config's keys of those names.

    A corpus that megalm wrote at the prefix is replaced. Any other file at one of its paths raises DataError.
    """
    if job and not 0 <= job[0] < job[1]:
        raise DataError(
            f"There is no job {job[0]} of {job[1]}. Jobs are numbered from 0 to their count less 1."
        )
    checked_dtype(dtype, tokenizer)
    encoder = DocumentEncoder(tokenizer, append_eod, prepend_bos, special_tokens, prompt_encoding)
    work = Preparation(label(inputs), encoder, options, worker_count(workers), progress, dtype)
    check_output(inputs, prefix)
    found, output = find_inputs(inputs), writable_prefix(prefix)
    with disk_errors(output.parent, "Free some space or choose another output, and run the command again."):
        return work.run_job(found, output, *job) if job else work.run(found, output)


@dataclass(frozen=True)
class _Shard:
    inputs: list[Input]
    prefix: AnyPath  # Where its tokens are, or will be.

    def write(self, results: Iterator[Encoded | Counter[str]], writer: CorpusWriter) -> None:
        for name in file_names_of(self.inputs):
            write_shard(results, writer)
            writer.end_file(name)

    def is_done(self) -> bool:
        if self.inputs[0].prepared:
            return True
        try:
            return len(recorded_files(self.prefix)) == len(self.inputs)
        except DataError:
            return False


@dataclass(frozen=True)
class Preparation:
    """Tokenizes inputs shard by shard, and merges the shards into one corpus."""

    name: str
    encoder: DocumentEncoder
    options: ReadOptions
    workers: int
    progress: bool
    dtype: DTypeLike | None = None

    def key(self, inputs: Sequence[Input]) -> str:
        """Return a hash of everything that determines the tokens, apart from the bytes of the files."""
        return digest(reading_key(inputs, self.options), *self.encoder.key())

    def run(self, inputs: list[Input], prefix: Path) -> dict[str, Any]:
        parts = parts_folder(prefix)
        shards = self._plan(inputs, parts)
        with locked(parts / "merge.lock") as lock:
            for job_lock in sorted(parts.glob("job-*.lock")):
                with locked(job_lock):
                    pass  # This waits for a job that still runs.
            scratch = _emptied(parts / "merge")
            try:
                self._build(shards, prefix, scratch)
            except BaseException:
                if not lock.is_lost() and not any(parts.glob("*.idx")):
                    _remove(parts)
                raise
            _remove(parts)
        return summarize_corpus(prefix)

    def run_job(self, inputs: list[Input], prefix: Path, index: int, count: int) -> dict[str, Any]:
        parts = parts_folder(prefix)
        raw = [shard for shard in self._plan(inputs, parts) if not shard.inputs[0].prepared]
        if len(raw) < count:
            _log.warning(
                "Only %d of the %d jobs have work, since small files share a shard and a file is never divided.",
                len(raw),
                count,
            )
        share, name = raw[index::count], f"job-{index}-of-{count}"
        with locked(parts / f"{name}.lock"):
            self._make_parts(share, _emptied(parts / name))
            summaries = [summarize_corpus(shard.prefix) for shard in share]
        counts = ("documents", "tokens", "empty_records", "bad_records")
        return {
            "kind": "job",
            "job": f"{index}/{count}",
            "shards": len(share),
            **{key: sum(summary[key] for summary in summaries) for key in counts},
        }

    def _plan(self, inputs: list[Input], parts: Path) -> list[_Shard]:
        let_stamps_settle(inputs)
        shards = []
        for group in shards_of(inputs):
            if group[0].prepared:
                # Check it now, rather than hours later in the merge.
                IndexedCorpus(group[0].path).check_tokenizer(self.encoder.tokenizer)
                shards.append(_Shard(group, group[0].path))
            else:
                shards.append(_Shard(group, parts / digest(self.key(group), [item.stamp for item in group])))
        return shards

    def _build(self, shards: list[_Shard], prefix: Path, scratch: Path) -> None:
        direct = len(shards) == 1 and not shards[0].is_done()  # One shard needs no second copy.
        if not direct:
            self._make_parts(shards, scratch)
        with CorpusWriter(prefix, self.encoder.tokenizer, dtype=self.dtype, scratch=scratch) as writer:
            if direct:
                with closing(self._encoded(shards)) as results:
                    shards[0].write(results, writer)
                    next(results, None)  # Exhausting the stream completes the progress bar.
            else:
                for shard in shards:
                    writer.add_corpus(shard.prefix, file_names=file_names_of(shard.inputs))
            if not writer.num_tokens:
                raise DataError(f"{self.name} holds no text: every record is empty or was skipped.")

    def _make_parts(self, shards: list[_Shard], scratch: Path) -> None:
        missing = [shard for shard in shards if not shard.is_done()]
        if len(missing) < len(shards):
            _log.info("%d of %d shards are tokenized already.", len(shards) - len(missing), len(shards))
        if not missing:
            return
        tokenizer = self.encoder.tokenizer
        with closing(self._encoded(missing)) as results:
            for shard in missing:
                assert isinstance(shard.prefix, Path)  # Only a prepared input may be remote.
                discard_corpus(shard.prefix)
                with CorpusWriter(shard.prefix, tokenizer, scratch=scratch, save_tokenizer=False) as part:
                    shard.write(results, part)
            next(results, None)

    def _encoded(self, shards: list[_Shard]) -> Generator[Any, None, None]:
        """Encode all shards as one stream, so that the workers never sit idle between shards."""
        size = sum(item.size for shard in shards for item in shard.inputs)
        workers = self.workers if size >= _WORTH_WORKERS_BYTES else 0
        with progress_bar(f"Tokenizing {self.name}", size, shown=self.progress) as report:
            yield from encode_in_order(self._read(shards, report), self.encoder, workers)

    def _read(
        self, shards: list[_Shard], report: Callable[[int], None]
    ) -> Iterator[Batch | Encoded | Counter[str]]:
        done = 0
        for shard in shards:
            batcher = Batcher(self.encoder)
            for item in shard.inputs:
                counts: Counter[str] = Counter()
                is_plain_text = file_format(item.path, self.options) == "text"
                is_one_text = is_plain_text and self.options.document == "file"
                with open_source(item.path, self.options, counts) as source:
                    for batch in batcher.add(read_records(source), item.path, is_one_text):
                        yield batch
                        report(done + source.raw.tell())
                done += item.size
                yield from batcher.flush()
                report(done)
                check_unchanged([item])
                if item is shard.inputs[-1]:
                    batcher.check_markers()  # Before the shard is kept, so that a second attempt stops too.
                yield counts  # The counts mark the end of a file.


def _emptied(folder: Path) -> Path:
    """Return `folder`, after deleting the drafts that a killed run left in it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _remove(parts: Path) -> None:
    # Renamed first: a process that waits for the lock makes the folder anew, and must find it untouched.
    gone = parts.with_name(f".{parts.name}.{os.urandom(4).hex()}")
    parts.rename(gone)
    shutil.rmtree(gone, ignore_errors=True)
