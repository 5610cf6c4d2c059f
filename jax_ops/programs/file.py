"""The container of a saved program: a JSON header and some blobs. docs/programs.md specifies it."""

import hashlib
import itertools
import json
import os
import secrets
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

VERSION = 2

_MAGIC = b"\x89JAXOPS\n"
_PREFIX = struct.Struct("<8sIQQ")  # the magic, the version, and the sizes of the file and of the header
_DIGEST_BYTES = 32


def pack(header: dict[str, Any], blobs: Sequence[bytes]) -> list[bytes]:
    """The parts of a file, in order."""
    text = json.dumps(header | {"blobs": [len(blob) for blob in blobs]}, sort_keys=True).encode()
    size = _PREFIX.size + len(text) + sum(map(len, blobs)) + _DIGEST_BYTES
    parts, digest = [_PREFIX.pack(_MAGIC, VERSION, size, len(text)), text, *blobs], hashlib.sha256()
    for part in parts:
        digest.update(part)
    return [*parts, digest.digest()]


def write(path: Path, parts: Sequence[bytes]) -> None:
    """Replaces a regular file. Anything else that is there, such as a pipe or a device, is written into."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists() and not target.is_file():
            with path.open("wb") as file:
                file.writelines(parts)
        else:
            _replace(target, parts)
    except OSError as error:
        raise OSError(error.errno, f"Program.save: {error.strerror}", str(path)) from None


def _replace(target: Path, parts: Sequence[bytes]) -> None:
    """Replaces the file in one step, so that a failure leaves what was there."""
    draft = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode & 0o777)
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()


def refuse(path: Path | str, reason: str) -> NoReturn:
    raise ValueError(f"load_program: {path} {reason}")


def read(file: BinaryIO, path: Path | str) -> tuple[int, dict[str, Any], list[bytes]]:
    """The format version, the header and the blobs."""
    prefix = file.read(_PREFIX.size)
    if not prefix:
        refuse(path, "is empty.")
    if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
        refuse(path, "is not a jax_ops program. Those are written by Program.save.")
    data = memoryview(prefix + file.read())
    if len(prefix) < _PREFIX.size:
        refuse(path, f"is truncated: it has only {len(data)} bytes.")
    _, version, size, header_size = _PREFIX.unpack(prefix)
    if version > VERSION:
        refuse(path, f"has format version {version}, and this jax_ops reads up to {VERSION}. Upgrade jax_ops.")
    if len(data) < size:
        refuse(path, f"is truncated: it has {len(data):,} of its {size:,} bytes.")
    if len(data) > size or hashlib.sha256(data[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        refuse(path, "is damaged: its checksum does not match.")
    body = data[_PREFIX.size : -_DIGEST_BYTES]
    try:
        header = json.loads(bytes(body[:header_size]))
        ends = list(itertools.accumulate(header.pop("blobs"), initial=header_size))
        return version, header, [bytes(body[begin:end]) for begin, end in itertools.pairwise(ends)]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        refuse(path, f"is damaged: its header cannot be read ({error!r}).")
