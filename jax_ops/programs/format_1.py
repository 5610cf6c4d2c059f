"""Restates a format 1 file as format 2.

Each of its modules is a FlatBuffer that `jax.export` wrote, and that JAX reads for only six months. The few fields that
matter are read here. Their numbers are those of JAX 0.10.2 to 0.12, which wrote all such files.
"""

from typing import Any

_IN_AVALS, _OUT_AVALS, _PLATFORMS, _CODE, _KEPT = 3, 5, 9, 13, 15  # fields of a module
_SHAPE, _DTYPE = 1, 2  # fields of an array's type
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16", "int4", "uint4"),
    *("float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float0"),
    *("float8_e4m3", "float8_e3m4", "float8_e8m0fnu", "float4_e2m1fn"),
)


def migrate(header: dict[str, Any], blobs: list[bytes]) -> tuple[dict[str, Any], list[bytes]]:
    names = header["modules"]
    modules = {name: _Table.root(blob) for name, blob in zip(names, blobs, strict=False)}
    function = modules["forward-0"]
    inputs, outputs = ([_type(x) for x in function.tables(field)] for field in (_IN_AVALS, _OUT_AVALS))
    added = {
        "platforms": function.strings(_PLATFORMS),
        "inputs": inputs[len(header["weights"]) :],
        "outputs": outputs,
        "modules": [[name, module.numbers(_KEPT, "Uint16").tolist()] for name, module in modules.items()],
        "nested": False,
        "rules": [],
        "classes": None,
    }
    code = [module.numbers(_CODE, "Uint8").tobytes() for module in modules.values()]
    return header | added, [*code, *blobs[len(names) :]]


def _type(table: "_Table") -> list[Any]:
    return [_DTYPES[table.byte(_DTYPE)], table.strings(_SHAPE)]


class _Table:
    """Reads a FlatBuffers table's fields by number."""

    def __init__(self, data: bytes, position: int) -> None:
        import flatbuffers  # type: ignore[import-untyped]  # here, since only old files need it

        self._table, self._types = flatbuffers.Table(data, position), flatbuffers.number_types

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, int.from_bytes(data[:4], "little"))

    def byte(self, field: int) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, self._types.Uint8Flags))

    def numbers(self, field: int, kind: str) -> Any:
        return self._table.GetVectorAsNumpy(getattr(self._types, f"{kind}Flags"), self._table.Offset(4 + 2 * field))

    def strings(self, field: int) -> list[str]:
        return [self._table.String(position).decode() for position in self._items(field)]

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self._table.Bytes, self._table.Indirect(position)) for position in self._items(field)]

    def _items(self, field: int) -> range:
        if not (offset := self._table.Offset(4 + 2 * field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)
