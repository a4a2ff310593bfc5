"""Listings decode manifests on several threads. Before 0.23, msgspec could crash at a type's first use."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import msgspec

from tests.support.ranks import run_alone

SCHEMA = """
from __future__ import annotations
import dataclasses, msgspec

class File(msgspec.Struct):
    sizes: list[int]

@dataclasses.dataclass
class Folder:
    files: list[File]

class Document(msgspec.Struct):
    files: list[File]
    folder: Folder
"""
TEXT = b'{"files": [{"sizes": [1]}], "folder": {"files": [{"sizes": [2]}]}}'


def test_four_threads_can_be_the_first_to_decode_a_type():
    def job():
        together = threading.Barrier(4)

        def decode(kind):
            together.wait()
            return msgspec.json.decode(TEXT, type=kind).folder.files[0].sizes

        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool:
            for number in range(60):
                module = sys.modules[f"schema{number}"] = types.ModuleType(f"schema{number}")
                exec(SCHEMA, vars(module))
                assert list(pool.map(decode, [module.Document] * 4)) == [[2]] * 4

    run_alone(job)
