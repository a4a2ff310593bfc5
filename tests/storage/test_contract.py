"""What `Storage` promises, on every backend."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from distckpt.errors import CheckpointPathError, StorageError
from distckpt.storage import MissingFileError, open_directory, open_file, require_directory
from tests.storage.helpers import EVERYWHERE, MIB, get, noise, on, put, read_range, through_one_buffer

pytestmark = [on(*EVERYWHERE), pytest.mark.usefixtures("small_parts")]


def test_a_place_that_does_not_exist_is_empty_and_stays_absent(place):
    storage = open_directory(place.url, place.options)
    require_directory(storage, for_writing=True)
    assert storage.url() == place.url
    assert storage.url("a/b") == f"{place.url}/a/b"
    assert storage.listing() == ([], [])
    assert storage.walk("step") == {}
    assert storage.free_bytes() is None or storage.free_bytes() > 0
    storage.remove(["step/file"])
    storage.remove_directory("step")
    assert not storage.unlink_if_link("step")
    assert not storage.exists()


def test_files_are_listed_and_walked_with_their_sizes(storage):
    for path, size in {"top": 1, "step/manifest": 0, "step/model/a": 300, "step.1/other": 2}.items():
        put(storage, path, noise(size))
    storage.sync_directory("step")
    directories, files = storage.listing()
    assert (sorted(directories), files) == (["step", "step.1"], ["top"])
    assert storage.listing("step") == (["model"], ["manifest"])
    assert storage.listing("top") == ([], [])
    walked = storage.walk("step")
    assert {path: info.size for path, info in walked.items()} == {"manifest": 0, "model/a": 300}
    assert abs(walked["manifest"].modified - time.time()) < 120
    assert len(storage.walk("")) == 4
    assert list(map(storage.size, ["top", "step/manifest", "step", "to", "a/b"])) == [1, 0, None, None, None]
    assert storage.exists()


def test_nothing_is_cached(storage, place):
    other = open_directory(place.url, place.options)
    put(other, "step/old")
    assert (storage.listing("step").files, get(storage, "step/old")) == (["old"], b"data")
    put(other, "step/new")
    other.remove(["step/old"])
    assert (storage.listing("step").files, list(storage.walk("step"))) == (["new"], ["new"])
    with pytest.raises(MissingFileError):
        get(storage, "step/old")


def test_a_large_file_returns_whole_and_in_ranges(storage):
    data = noise(11 * MIB + 7)
    put(storage, "large", data)
    assert read_range(storage, "large", 0, len(data)) == data
    spans = [(3, 10), (10, 500), (2000, 2001), (4 * MIB, 10 * MIB), (len(data) - 5, len(data))]
    unannounced = [(1, 4), (3 * MIB, 5 * MIB), (7, 7)]
    with storage.open("large", spans) as reader:
        for start, end in spans[:1] + spans[2:] + unannounced:
            buffer = bytearray(end - start)
            reader.read_into(start, memoryview(buffer))
            assert buffer == data[start:end]


def test_tiny_and_typed_buffers_keep_their_order(storage):
    data = noise(200_000)
    pieces = [data[i : i + 8] for i in range(0, 80_000, 8)]
    pieces += [b"", memoryview(data[80_000:-8]).cast("f"), data[-8:]]
    storage.write("file", lambda: pieces, len(data))
    assert get(storage, "file") == data


def test_read_stops_at_its_limit(storage):
    put(storage, "file", b"0123456789")
    put(storage, "empty", b"")
    assert [storage.read("file", limit) for limit in (0, 4, 11)] == [b"", b"0123", b"0123456789"]
    assert get(storage, "empty") == b""


def test_absent_and_short_files_are_missing(storage):
    put(storage, "step/short", b"1234")
    for path in ("step/absent", "absent/file", "step"):
        with pytest.raises(MissingFileError, match=f"could not read .*{path}"):
            get(storage, path)
    for path, start, end in [("step/absent", 0, 1), ("step/short", 2, 5), ("step/short", 9, 12)]:
        with pytest.raises(MissingFileError, match=path):
            read_range(storage, path, start, end)


def test_publish_streams_content_of_unknown_length(storage):
    data = noise(10 * MIB)  # a whole number of parts
    storage.publish("file", through_one_buffer(data))
    assert get(storage, "file") == data
    assert storage.listing() == ([], ["file"])


def test_publish_replaces_a_file_or_leaves_it_whole(storage, place):
    storage.publish("file", lambda: [b"the old one"])

    def content():
        yield b"n"
        assert get(storage, "file") == b"the old one"
        yield b"ew"

    if "/bare/" in place.url:
        with pytest.raises(StorageError, match="remove it first or choose another name"):
            storage.publish("file", content, 3)
        assert get(storage, "file") == b"the old one"
    else:
        storage.publish("file", content, 3)
        assert get(storage, "file") == b"new"
    assert storage.listing() == ([], ["file"])


@pytest.mark.parametrize(("method", "size"), [("write", 6 * MIB), ("publish", 100)])
def test_an_error_from_the_content_passes_through_and_leaves_nothing(storage, method, size):
    put(storage, "old")
    error, calls = OSError(errno.EIO, "would be retried if it were the storage's"), []

    def content():
        calls.append(1)
        yield noise(size)
        raise error

    with pytest.raises(OSError) as caught:
        getattr(storage, method)("old" if method == "publish" else "new", content, size)
    assert (caught.value, calls) == (error, [1])
    assert (storage.listing().files, get(storage, "old")) == (["old"], b"data")


def test_content_of_the_wrong_size_is_not_stored(storage):
    for size in (3, 5):
        with pytest.raises(ValueError, match="announced"):
            storage.write("file", lambda: [b"data"], size)
    assert storage.listing() == ([], [])


def test_an_error_from_on_progress_abandons_a_write(storage):
    error, calls = ConnectionError("another rank failed"), []

    def abandon():
        calls.append(1)
        raise error

    storage.on_progress = abandon
    with pytest.raises(ConnectionError) as caught:
        storage.write("file", through_one_buffer(noise(6 * MIB)), 6 * MIB)
    del storage.on_progress
    assert (caught.value, calls) == (error, [1])
    assert storage.listing() == ([], [])


def test_publish_reports_no_progress_once_the_file_is_there(storage, place):
    observer, seen = open_directory(place.url, place.options), []
    storage.on_progress = lambda: seen.append("file" in observer.listing().files)
    storage.publish("file", lambda: [b"data"])
    assert seen[0] is False
    assert not any(seen) or "/bare/" in place.url  # with no rename, it is written in place


def test_a_duplicate_outlives_its_source(storage, place):
    put(storage, "a/file")
    storage.make_directory("b")
    assert not storage.duplicate("a/absent", "b/absent")
    made = storage.duplicate("a/file", "b/file")
    assert made == (not any(name in place.url for name in ("/bare/", "/drive/", "-server-", "sftp:")))
    storage.remove(["a/file"])
    assert [get(storage, f"b/{name}") for name in storage.walk("b")] == [b"data"] * made


def test_removing_a_directory_spares_files_and_their_folders(storage):
    for path in ("step/model/a", "step/notes/deep/mine", "step-2/b"):
        put(storage, path)
    storage.remove(["step/model/a", "step/model/never-there"])
    storage.remove_directory("step")
    assert storage.listing("step") == (["notes"], [])
    assert get(storage, "step/notes/deep/mine") == b"data"
    storage.remove(["step/notes/deep/mine"])
    storage.remove_directory("step")
    assert storage.listing() == (["step-2"], [])


def test_odd_names_are_just_text(place):
    odd = "lr[1e-3] *?%20#1+é 模型{x}&a=b"
    storage = open_directory(f"{place.url}/{odd}", place.options)
    assert storage.url() == f"{place.url}/{odd}"
    put(storage, "dir/ab", b"neighbour")
    names = [odd, "a*", "a[b]", "a?versionId=1"]
    for name in names:
        storage.publish(f"dir/{name}", lambda name=name: [name.encode()])
    assert sorted(storage.walk("dir")) == sorted(["ab", *names])
    assert [get(storage, f"dir/{name}").decode() for name in names] == names
    assert open_directory(place.url, place.options).listing().directories == [odd]
    storage.remove([f"dir/{name}" for name in names])
    assert storage.listing("dir").files == ["ab"]


def test_no_path_leads_out_of_the_directory(storage):
    calls = [storage.listing, storage.walk, storage.make_directory, storage.remove_directory]
    calls += [storage.unlink_if_link, lambda path: storage.remove([path])]
    calls += [lambda path: get(storage, path), lambda path: read_range(storage, path, 0, 1)]
    calls += [lambda path: storage.write(path, list, 0), lambda path: storage.publish(path, list)]
    calls += [lambda path: storage.duplicate(path, "b"), lambda path: storage.duplicate("a", path)]
    for path in ("../outside", "a/../../outside", "/outside", "a\0b"):
        for call in calls:
            with pytest.raises(CheckpointPathError):
                call(path)


def test_threads_share_a_storage(storage):
    def round_trip(size):
        put(storage, f"step/{size}", noise(size))
        return read_range(storage, f"step/{size}", 0, size) == noise(size)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(round_trip, range(1000, 1008)))


def test_paths_of_the_wrong_kind_are_refused_with_one_that_works(storage, place):
    put(storage, "results/model.pt")
    file, options = f"{place.url}/results/model.pt", place.options
    for tail in ("", "/a/b"):
        with pytest.raises(CheckpointPathError, match=f"such as {place.url}/results/model-checkpoints{tail}"):
            require_directory(open_directory(file + tail, options), for_writing=False)
        better = open_directory(f"{place.url}/results/model-checkpoints{tail}", options)
        require_directory(better, for_writing=True)
    for directory in (f"{place.url}/results", f"{place.url}/TPU/"):
        with pytest.raises(CheckpointPathError, match=f"such as {directory.rstrip('/')}/model.pt"):
            open_file(directory, options, for_writing=True)
    with pytest.raises(CheckpointPathError, match=f"lies under {file}, which is a file"):
        open_file(f"{file}/weights.pt", options, for_writing=True)
    parent, name = open_file(file, options, for_writing=True)
    assert (parent.url(name), get(parent, name)) == (file, b"data")
    assert list(storage.walk("")) == ["results/model.pt"]
