"""Element types by their torch names, without importing torch."""

from __future__ import annotations

from typing import NamedTuple


class Dtype(NamedTuple):
    itemsize: int
    safetensors: str | None
    """None where safetensors 0.7 has no such type: it is stored as U8, with the bytes as a last dimension."""


DTYPES = {
    "bool": Dtype(1, "BOOL"),
    "uint8": Dtype(1, "U8"),
    "int8": Dtype(1, "I8"),
    "uint16": Dtype(2, "U16"),
    "int16": Dtype(2, "I16"),
    "uint32": Dtype(4, "U32"),
    "int32": Dtype(4, "I32"),
    "uint64": Dtype(8, "U64"),
    "int64": Dtype(8, "I64"),
    "float16": Dtype(2, "F16"),
    "bfloat16": Dtype(2, "BF16"),
    "float32": Dtype(4, "F32"),
    "float64": Dtype(8, "F64"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "float8_e4m3fnuz": Dtype(1, None),
    "float8_e5m2fnuz": Dtype(1, None),
    "float8_e8m0fnu": Dtype(1, None),
    "float4_e2m1fn_x2": Dtype(1, None),
    "complex32": Dtype(4, None),
    "complex64": Dtype(8, "C64"),
    "complex128": Dtype(16, None),
}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
