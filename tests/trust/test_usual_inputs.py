"""Inputs as people pass them either work, or get a message that names the op and the cause."""

import inspect

import jax
import numpy as np
import pytest

import jax_ops as jo
from tests.detection.inputs import BOXES
from tests.inputs import assert_close, assert_same
from tests.specs import CASES, SPECS

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def is_key(x):
    return x.dtype == np.uint32


@each_case
def test_lists_and_64_bit_numpy_arrays(case, rng):
    args = case.batch(rng)
    expected = case.call(*args)
    wide = {"f": np.float64, "c": np.complex128, "i": np.int64}
    assert_same(case.call(*(x.astype(wide.get(x.dtype.kind, x.dtype)) for x in args)), expected)
    assert_close(case.call(*(x if is_key(x) else x.tolist() for x in args)), expected)


@each_case
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_integers_in_place_of_floats(case, rng, dtype):
    """Boxes in whole pixels, and images. The values are small and positive, so that any dtype holds them."""
    args = [np.rint(abs(x) % 11 + 1) if x.dtype == np.float32 and x.ndim else x for x in case.batch(rng)]
    whole = [x.astype(dtype) if x.dtype == np.float32 and x.ndim else x for x in args]
    if not SPECS[case.op].takes_integers:
        first, *_ = inspect.signature(getattr(jo, case.op)).parameters
        with pytest.raises(
            TypeError, match=f"^{case.op}: {first} .*must have one of the dtypes float16, .*, got u?int"
        ):
            case.call(*whole)
        return
    for got, expected in zip(*(jax.tree.leaves(case.call(*given)) for given in (whole, args)), strict=True):
        if got.dtype != expected.dtype:  # it only moves or adds numbers, which stay integers and may wrap
            expected = np.asarray(expected).astype(np.int64).astype(got.dtype)
        assert_close(got, expected)


@each_case
def test_text_for_numbers_and_floats_for_indices_masks_or_keys_are_named(case, rng):
    args = case.batch(rng)
    for i, x in enumerate(args):
        wrong = [np.full(x.shape, "1")] * (i == 0) + [x.real.astype(float)] * (x.dtype.kind in "iub")
        for value in wrong:
            with pytest.raises(TypeError, match=r"^\w+: [\w.\[\]]+ must .*, got (ndarray|float)"):
                case.call(*args[:i], value, *args[i + 1 :])


def test_wide_integers_do_not_wrap_into_range(x64):
    wild = np.array([2**32 + 1, -(2**32) + 1, 1])
    assert jo.take_valid(np.array([5, 6]), wild).tolist() == [0, 0, 6]
    assert jo.sample_matches(jo.Matches(wild, wild, wild), key=None, num_samples=8).indices[:2].tolist() == [2, -1]


BIG = 2**32 + 2**10  # float32 holds it, and it wraps to a harmless 1024


def with_first(value, number):
    return [with_first(value[0], number), *value[1:]] if isinstance(value, list) else number


def outcome(op, arguments):
    """The result's numbers, or None if it is refused by name."""
    try:
        result = getattr(jo, op)(**arguments)
    except (ValueError, TypeError) as error:
        assert str(error).startswith(f"{op}: ")
        return None
    return [np.asarray(x, float) for x in jax.tree.leaves(result.copy() if isinstance(result, jo.View) else result)]


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("op", SPECS)
def test_large_integers_do_not_wrap(op, wide):
    """One that is used as a float gives what that float gives. Any other keeps its value or is refused."""
    groups = SPECS[op].whole_numbers
    usual = groups.arguments
    with jax.enable_x64(wide):
        assert outcome(op, usual) is not None
        for name in (name for name, value in usual.items() if type(value) in (int, list)):
            for number in (BIG, -BIG, np.int64(BIG) if wide else np.uint64(BIG)):
                got = outcome(op, usual | {name: with_first(usual[name], number)})
                if name in groups.sizes:
                    assert got is None, name
                    continue
                stand_in = int(np.sign(number)) * 2**29 if name in groups.counts | groups.indices else float(number)
                expected = outcome(op, usual | {name: with_first(usual[name], stand_in)})
                may_refuse = groups.may_refuse or name in groups.indices | groups.fractions
                if got is None:
                    assert expected is None or may_refuse, name
                elif name not in groups.fractions:  # of which only Python numbers are checked, and the rest clamped
                    for x, y in zip(got, expected, strict=True):
                        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5, err_msg=name)


def test_large_integers_do_not_wrap_beside_traced_values_or_without_jit():
    def clipped(height):
        return jo.clip_boxes([[0, 0, 3000, 3000]], (height, BIG))

    assert jax.jit(clipped)(5).tolist() == [[0, 0, 3000, 5]]
    with pytest.raises(ValueError, match=r"^take_valid: indices must fit in int32"):
        jax.jit(lambda i: jo.take_valid([1, 2], [i, np.int64(BIG)]))(0)
    with jax.disable_jit():
        assert clipped(5).tolist() == [[0, 0, 3000, 5]]
        with pytest.raises(ValueError, match=r"^take_valid: indices must fit in int32"):
            jo.take_valid([1, 2], [BIG])


def test_large_integers_that_stay_integers_are_kept_or_refused():
    send = jax.shard_map(
        lambda: jo.send_recv([BIG], "a", source=0, target=0),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:1], "a"),
        in_specs=(),
        out_specs=jax.P(),
        check_vma=False,
    )
    program = jo.export_program(lambda x: x, 1, order=0)
    for call in (send, lambda: program(BIG), lambda: jo.take_valid([BIG], [0])):
        with pytest.raises(ValueError, match="must fit in int32 while jax_enable_x64 is off"):
            call()
    assert jo.take_valid(np.uint32([1]), [-1], fill=2**32 - 1).tolist() == [2**32 - 1]
    assert jo.take_valid(np.uint8([1]), [-1], fill=-1).tolist() == [255]
    assert jo.take_valid([False], [-1], fill=2**32).tolist() == [True]
    with pytest.raises(ValueError, match=r"^clip_boxes: image_size must fit in 64 bits, .* Write it as a float"):
        jo.clip_boxes(BOXES, (10**30, 1))
    with jax.enable_x64(True):
        assert jo.take_valid([1], [-1], fill=2**62 + 1).tolist() == [2**62 + 1]
        with pytest.raises(ValueError, match=f"^take_valid: fill must fit in int32, got {BIG}"):
            jo.take_valid(np.int32([1]), [-1], fill=BIG)
        with pytest.raises(ValueError, match=f"^as_strided_add: updates must fit in int32, got {BIG}"):
            jo.as_strided_add(np.int32([1]), BIG, ())
