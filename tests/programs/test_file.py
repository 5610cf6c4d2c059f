"""The container, built here by hand from its description in docs/programs.md."""

import collections
import copy
import hashlib
import json
import os
import pickle
import stat
import struct
import tempfile
import tty

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_ops as jo
from tests.programs.format_1 import FOLDER


@pytest.fixture(scope="module")
def program():
    return jo.export_program(lambda x: jo.row_conv(x, np.array([[1], [2]], np.float32)), jnp.ones((3, 1)), order=0)


@pytest.fixture(scope="module")
def stored(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "program"
    program.save(path)
    return path.read_bytes()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("file") / "given"

    def from_bytes(data):
        path.write_bytes(data)
        return jo.load_program(path)

    return from_bytes


def split(data):
    size = struct.unpack_from("<Q", data, 20)[0]
    return json.loads(data[28 : 28 + size]), data[28 + size : -32]


def join(header, blobs, version=2):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    data = b"\x89JAXOPS\n" + struct.pack("<IQQ", version, 60 + len(text) + len(blobs), len(text)) + text + blobs
    return data + hashlib.sha256(data).digest()


def test_the_layout_is_as_documented(stored):
    header, blobs = split(stored)
    assert join(header, blobs) == stored
    assert header["kernels"] == ["row_conv"]
    assert header["weights"] == [["float32", [2, 1]]]
    assert blobs[header["blobs"][0] :] == struct.pack("<2f", 1, 2)


def test_holds_no_path_of_the_writers_machine(stored):
    assert b".py" not in stored


def test_saving_a_loaded_program_gives_the_same_file(stored, load, tmp_path):
    load(stored).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == stored


@given(data=st.data())
def test_any_truncation_is_named(stored, load, data):
    with pytest.raises(ValueError, match=r"^load_program: .*given is truncated"):
        load(stored[: data.draw(st.integers(1, 40) | st.integers(1, len(stored) - 1))])


@given(data=st.data())
def test_any_flipped_bit_is_refused(stored, load, data):
    damaged = bytearray(stored)
    place = data.draw(st.integers(0, 40) | st.integers(0, len(stored) - 1))
    damaged[place] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(ValueError, match="is damaged: its checksum" if place >= 20 else r"^load_program: "):
        load(damaged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\x80\x04K\x01.", "is not a jax_ops program"),
        (lambda data: data + b"\n", "is damaged"),
        (lambda data: join(*split(data), version=3), "has format version 3, and this jax_ops reads up to 2. Upgrade"),
        (lambda data: join([], b""), "its header cannot be read"),
        (lambda data: join(split(data)[0] | {"kernels": ["warp_drive"]}, split(data)[1]), "lacks: warp_drive. Upgrade"),
        (lambda data: join(split(data)[0] | {"kernels": [1]}, split(data)[1]), "cannot be read"),
        (lambda data: join(split(data)[0] | {"weights": [["int32", [2, 1]]]}, split(data)[1]), "are not those of"),
        (lambda data: join(split(data)[0] | {"result_keys": ["dice"]}, split(data)[1]), "cannot be read .*dice"),
        (lambda data: join(split(data)[0] | {"jax": "9.0"}, bytes(len(split(data)[1]))), r"written with JAX 9\.0"),
    ],
)
def test_other_files_are_named(stored, load, change, message):
    with pytest.raises(ValueError, match=f"^load_program: .*given .*{message}"):
        load(change(stored))


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    0.5,
    "",
    "array",
    "bool",
    "O",
    "\ud800",
    [],
    [0],
    [[]],
    ["x", 1],
    {},
    {"a": 1},
]


def with_an_odd_value(rng, node):
    """Replaces, drops or doubles one entry, at any depth."""
    if not isinstance(node, list | dict) or not node or rng.random() < 0.1:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    items = list(node.items() if isinstance(node, dict) else enumerate(node))
    i = rng.integers(len(items))
    changed = [(items[i][0], with_an_odd_value(rng, items[i][1]))]
    items[i : i + 1] = [[], [items[i]] * 2, *[changed] * 8][rng.integers(10)]
    return dict(items) if isinstance(node, dict) else [value for _, value in items]


def with_odd_bytes(rng, data, places):
    data = bytearray(data)
    for place in rng.choice(places, rng.integers(1, 4)):
        data[place] = rng.choice([0, 255, ord("1"), rng.integers(256)])
    return bytes(data)


@pytest.mark.parametrize("part", ["sizes", "text", "header"])
def test_a_wrong_file_with_a_right_checksum_is_refused_or_works(load, tmp_path, rng, part):
    def run(inputs, key):
        return {"y": jo.row_conv(inputs["x"], np.ones((2, 1), np.float32)), "rest": (key, None)}

    args = {"x": jnp.ones((3, 1))}, jax.random.key(0)
    jo.export_program(run, *args, order=0).save(tmp_path / "program")
    data = (tmp_path / "program").read_bytes()
    header, blobs = split(data)
    text = json.dumps(header).encode()
    fuzzed = {
        "sizes": lambda: (start := with_odd_bytes(rng, data[:-32], range(8, 28))) + hashlib.sha256(start).digest(),
        "text": lambda: join(with_odd_bytes(rng, text, len(text)), blobs),
        "header": lambda: join(with_an_odd_value(rng, header), blobs),
    }[part]

    refusals = collections.Counter()
    for _ in range(400):
        try:
            program = load(fuzzed())
        except ValueError as error:
            refusals[str(error).partition(":")[0]] += 1
            continue
        program.save(tmp_path / "copy")
        try:
            jax.eval_shape(lambda program=program: [program(*args)][:0])
        except (TypeError, ValueError) as error:  # it may now take other arguments
            assert str(error).startswith("run_program: ")
    assert list(refusals) == ["load_program"]


def test_a_wrong_format_1_wrapper_is_refused_or_loads(load, rng):
    header, blobs = split((FOLDER / "format-1-effectful-0.10.2.jaxops").read_bytes())
    start = blobs.index(b"ML\xefR")  # jaxlib's reader of MLIR trusts its input, and may abort
    places = [*range(start - 4), *range(start + struct.unpack_from("<I", blobs, start - 4)[0], len(blobs))]
    refusals = set()
    for _ in range(400):
        try:
            repr(load(join(header, with_odd_bytes(rng, blobs, places), version=1)))
        except ValueError as error:
            refusals.add(str(error).partition(":")[0])
    assert refusals == {"load_program"}


def test_a_missing_file_or_folder(program, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        jo.load_program(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"Program\.save: .*absent"):
        program.save(tmp_path / "absent" / "program")


def test_a_failed_save_leaves_the_old_file(program, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "program"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        program.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_saving_keeps_a_link_and_the_permissions(program, stored, tmp_path):
    path, link = tmp_path / "program", tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path)
    program.save(link)
    assert link.is_symlink()
    assert path.read_bytes() == stored
    assert path.stat().st_mode & 0o777 == 0o600


def test_saving_writes_into_a_pipe(program, stored, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        program.save(path)
        assert reader.read() == stored
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_saving_writes_into_a_device(program, stored):
    ours, theirs = os.openpty()
    with open(ours, "rb") as reader, open(theirs, "wb"):
        tty.setraw(theirs)
        program.save(os.ttyname(theirs))
        assert reader.read(len(stored)) == stored


def test_saving_writes_into_an_open_file_that_has_no_name(program, stored, tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        program.save(f"/dev/fd/{file.fileno()}")
        assert file.read() == stored
    assert not list(tmp_path.iterdir())


def test_saving_onto_a_folder_is_refused(program, tmp_path):
    with pytest.raises(IsADirectoryError, match=r"Program\.save: "):
        program.save(tmp_path)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_called_program_can_be_copied(program, duplicate):
    x = jnp.ones((3, 1))
    assert program(x).tolist() == duplicate(program)(x).tolist() == [[3], [3], [1]]
