"""Copying some of a checkpoint's files, verified on the way: to another disk, or to the mirror."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec

from distckpt.errors import CorruptCheckpointError, Failure, StorageError
from distckpt.format.datafile import DataFile
from distckpt.format.manifest import FileEntry, join, part_name, printable
from distckpt.format.stored import Source, StoredFiles
from distckpt.process.threads import in_parallel
from distckpt.storage import Storage

_WRITER = re.compile(r"(?:part-|.*/)([0-9]{5,8})-")

Progress = Callable[[], None]


class FileSet(msgspec.Struct, frozen=True, array_like=True):
    """Some files of a checkpoint, with what it takes to verify them."""

    directory: str
    save_id: str
    slim: list[str] | None
    listed: list[FileEntry]
    """All files of the ranks that wrote those, since each rank's checksums are in its part file."""
    wanted: list[str]

    def open(self, source: Source, directory: str | None = None) -> StoredFiles:
        directory = self.directory if directory is None else directory
        return StoredFiles(source, directory, self.save_id, self.listed, self.slim)


class Shares:
    """A checkpoint's files by the rank that wrote them. The index is rank 0's."""

    def __init__(self, directory: str, save_id: str, slim: list[str] | None, files: Iterable[FileEntry]):
        self.directory, self.save_id, self._slim = directory, save_id, slim
        self.by_writer: dict[int, list[FileEntry]] = defaultdict(list)
        for file in files:
            self.by_writer[writer_of(file.path)].append(file)

    def select(self, wanted: Collection[str]) -> FileSet:
        listed = [file for writer in sorted(set(map(writer_of, wanted))) for file in self.by_writer[writer]]
        return FileSet(self.directory, self.save_id, self._slim, listed, list(wanted))


def writer_of(path: str) -> int:
    return int(match[1]) if (match := _WRITER.match(path)) else 0


def copy_files(
    source: StoredFiles,
    wanted: Collection[str],
    target: Storage,
    directory: str,
    progress: Progress,
    *,
    replace: bool = False,
) -> None:
    """`CorruptCheckpointError` means that the source is damaged. With `replace`, each arrives in one step."""
    write = target.publish if replace else target.write

    def copy(job: DataFile | str, check: Progress) -> None:
        if isinstance(job, str):
            data = source.document_bytes(job)
            write(join(directory, job), lambda: [data], len(data))
            return

        def beat() -> None:
            check()
            progress()

        def content() -> Iterator[memoryview]:
            with source.open(job, [(0, job.size)], beat) as verified:
                yield verified.header
                yield from verified.blocks()

        write(join(directory, job.path), content, job.size)

    in_parallel(copy, _described(source, wanted), target.parallel_files)
    for folder in sorted({path.rpartition("/")[0] for path in wanted}, reverse=True):
        target.sync_directory(join(directory, folder).rstrip("/"))


def verify_files(
    stored: StoredFiles, wanted: Collection[str], original: StoredFiles, progress: Progress
) -> None:
    """Data files are held against the checksums in `original`, since a copy may not have those yet."""

    def verify(job: DataFile | str, _: object) -> None:
        if isinstance(job, str):
            stored.document_bytes(job)
        else:
            stored.verify(job, progress)

    threads = stored.source.threads_for(sum(stored.files[path].size for path in wanted))
    in_parallel(verify, _described(original, wanted), threads)


def damage_in(stored: StoredFiles, paths: Iterable[str], progress: Progress) -> dict[str, str]:
    """What is wrong with each that cannot be read intact. Data with a bad part file is not judged."""
    problems = {}
    for path in paths:
        is_judged = False
        try:
            _described(stored, [path])
            is_judged = True
            verify_files(stored, [path], stored, progress)
        except (CorruptCheckpointError, StorageError) as error:
            if is_judged:
                problems[path] = printable(Failure.of(error).cause)
    return problems


def _described(stored: StoredFiles, wanted: Collection[str]) -> list[DataFile | str]:
    """The data files with their checksums, and then the documents by name."""
    data = [path for path in wanted if not stored.files[path].checksum]
    found = {file.path: file for writer in set(map(writer_of, data)) for file in stored.part(writer).files}
    for path in data:
        if path not in found:
            part = stored.url(part_name(writer_of(path), stored.save_id))
            raise CorruptCheckpointError(f"{part} disagrees with the manifest on {path[:200]!r}.")
    return [*(found[path] for path in data), *(path for path in wanted if stored.files[path].checksum)]
