"""Static fields are part of a program's code, so a call with other ones is refused."""

import dataclasses
import enum
import functools
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.core import FrozenDict
from flax.training.train_state import TrainState

import jax_ops as jo
from tests.inputs import assert_close
from tests.programs.format_1 import Layer, scaled


@jax.tree_util.register_pytree_node_class
class Tagged:
    def __init__(self, x, tag):
        self.x, self.tag = x, tag

    def tree_flatten(self):
        return (self.x,), self.tag

    @classmethod
    def tree_unflatten(cls, tag, children):
        return cls(*children, tag)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    size: int


class Plain:
    def __init__(self, value):
        self.value, self.lock, self.itself = value, threading.Lock(), self


def times(factor):
    def multiply(x):
        return x * factor

    return multiply


Mode = enum.Enum("Mode", "TRAIN TEST")
# Each makes a new object from 0 or 1.
TAGS = {
    "string": lambda i: "ab"[i],
    "none": lambda i: [None, 0][i],
    "long-tuple": lambda i: (*range(200), i),
    "set": lambda i: frozenset(["a", "b", "c", i]),
    "dict": lambda i: {"a": [0.5, i]},
    "enum": lambda i: [Mode.TRAIN, Mode.TEST][i],
    "dtype": lambda i: [np.dtype("float32"), jnp.bfloat16][i],
    "array": lambda i: np.arange(2000) == 1000 + i,
    "function": lambda i: [jax.nn.relu, jnp.tanh][i],
    "lambda": lambda i: [lambda x: x + 2, lambda x: x * 2][i],
    "closure": times,
    "transformed": lambda i: [jax.vmap, jax.grad][i](scaled),
    "partial": lambda i: functools.partial(jax.nn.gelu, approximate=bool(i)),
    "dataclass": Settings,
    "object": Plain,
    "tree": lambda i: jax.tree.structure(Layer(0, i)),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("statics") / "program"
    example = {name: Tagged(1.0, make(0)) for name, make in TAGS.items()}
    jo.export_program(lambda tags: sum(jax.tree.leaves(tags)), example, order=0).save(path)
    return path


@pytest.mark.parametrize("name", TAGS)
def test_any_auxiliary_data_must_be_equal(path, name):
    program, args = jo.load_program(path), {name: Tagged(1.0, make(0)) for name, make in TAGS.items()}
    assert program(args) == len(TAGS)
    with pytest.raises(ValueError, match=rf"^run_program: args\[0\]\['{name}'\] has the static fields"):
        program(args | {name: Tagged(1.0, TAGS[name](1))})


def test_another_process_agrees(path, pytestconfig):
    script = (
        "import sys, jax_ops as jo\n"
        "program = jo.load_program(sys.argv[1])\n"
        f"print(program({ {name: {0: 2.0} for name in TAGS} }))\n"
        "from tests.programs.test_statics import TAGS, Tagged\n"
        "print(program({name: Tagged(1.0, make(0)) for name, make in TAGS.items()}))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script, path], env=environment, cwd=pytestconfig.rootpath)
    assert [*map(float, printed.split())] == [2 * len(TAGS), len(TAGS)]


def test_only_a_mapping_stands_for_a_class():
    other = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Other", ["x"]))
    program = jo.export_program(scaled, Layer(1.0, 2.0), order=0)
    assert program(Layer(3.0, 2)) == program({"x": 3.0}) == program(FrozenDict(x=3.0)) == 6
    with pytest.raises(ValueError, match=r"has the static fields \(5\), but the program was exported with \(2\)"):
        jax.jit(program)(Layer(3.0, 5.0))
    with pytest.raises(TypeError, match=r"args\[0\] must be a Layer, or a dict of its fields, got a Other"):
        program(other(3.0))


def test_a_node_without_arrays_counts_too():
    program = jo.export_program(lambda a: a.x[0] * a.x[1].size, Tagged((1.0, Settings(2), None), None), order=0)
    assert program(Tagged((3.0, Settings(2)), None)) == program({0: [3.0]}) == 6
    for rest, message in [
        ([Settings(5)], "has the static fields"),
        ([None], "must be a Settings"),
        ([Settings(2), Settings(2)], "the example had none there"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            program(Tagged((3.0, *rest), None))


def test_like_must_have_the_results_static_fields():
    program = jo.export_program(lambda layer: Layer(layer.x, layer.scale + 1), Layer(1.0, 2.0), order=0)
    assert program(Layer(1.0, 2.0), like=Layer(0, 3.0)) == Layer(1.0, 3.0)
    with pytest.raises(ValueError, match=r"like has the static fields \(2\), but the function returned \(3\)"):
        program(Layer(1.0, 2.0), like=Layer(0, 2.0))


def test_a_flax_state_that_is_built_again_is_accepted():
    def build(seed, rate):
        dense = linen.Dense(2)
        return TrainState.create(apply_fn=dense.apply, params=dense.init(jax.random.key(seed), x), tx=optax.sgd(rate))

    def run(state):
        return state.apply_fn(state.params, x)

    x = jnp.ones(2)
    program = jo.export_program(run, build(0, 0.1), order=0)
    assert_close(program(build(1, 0.1)), run(build(1, 0.1)))
    with pytest.raises(ValueError, match=r"args\[0\] has the static fields"):
        program(build(1, 0.2))
