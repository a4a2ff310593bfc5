"""Editing a checkpoint as someone hostile would: every checksum and size is made right again."""

import json

from distckpt.format.manifest import MANIFEST, checksum


def as_bytes(document):
    return document if isinstance(document, bytes) else json.dumps(document).encode()


def sealed(document):
    rest = as_bytes(document)[1:]
    return b'{\n  "checksum": "%s",%s' % (checksum(rest).encode(), rest)


class Forgery:
    """The documents of a checkpoint that one rank wrote, as JSON values or bytes, to change and `write`."""

    def __init__(self, directory):
        self.directory = directory
        self._index, self._part = (next(directory.glob(f"{kind}-*.json")) for kind in ("index", "part"))
        self._originals = [path.read_bytes() for path in (directory / MANIFEST, self._index, self._part)]
        self.reset()

    def reset(self):
        self.manifest, self.index, self.part = map(json.loads, self._originals)
        del self.manifest["checksum"]

    @property
    def weight(self):
        return self.index["items"]["model"]["tensors"]["weight"][0]

    @property
    def data_file(self):
        """The part's entry for the file that holds the weight."""
        return next(f for f in self.part["files"] if any(each[0] == "weight" for each in f["extents"]))

    def listed(self, path):
        return next(file for file in self.manifest["files"] if file["path"] == path)

    def list_documents(self):
        for path, document in ((self._index, self.index), (self._part, self.part)):
            path.write_bytes(data := as_bytes(document))
            self.listed(path.name).update(size=len(data), checksum=checksum(data))

    def write(self):
        self.list_documents()
        self.write_manifest()

    def write_manifest(self):
        (self.directory / MANIFEST).write_bytes(sealed(self.manifest))

    def replace_header(self, header):
        file = self.data_file
        path = self.directory / file["path"]
        path.write_bytes(data := header + path.read_bytes()[file["header_size"] :])
        file.update(header_size=len(header), header_checksum=checksum(header))
        self.listed(file["path"])["size"] = len(data)
