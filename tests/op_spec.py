"""What an op's spec file declares. `specs.py` finds those files, and the tests that all ops share read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

SUMMED = "summed"


@dataclass(frozen=True)
class Case:
    """A small call, which the contract suite puts through the rules for every op.

    A case with a kernel is also stored as a program under its name, so a released case keeps its name.
    """

    variant: str
    call: Callable  # takes the arrays of `make`, or lists in their place
    make: Callable  # (rng, n) -> arrays for one batch item, with n boxes, rois or rows
    kernels: int = 1  # custom calls in the compiled program
    differentiable: bool = True
    smooth: bool = True  # whether finite differences see the gradient
    broadcasts: bool = True  # false if one argument alone sets the shape, or the call gets its batch axes from `vmap`
    any_shape: bool = False  # whether the op never sees a wrong shape of the first argument
    dtypes: tuple[str, ...] = ("int32", "float32")  # of the results
    op: str = ""  # the public name, which `OpSpec` fills in

    @property
    def name(self):
        return f"{self.op}-{self.variant}"

    def batch(self, rng, *shape, n=5):
        items = [self.make(rng, n) for _ in range(max(int(np.prod(shape)), 1))]
        stacked = [np.stack(column)[: int(np.prod(shape))] for column in zip(*items, strict=True)]
        return [x.reshape(shape + x.shape[1:]) for x in stacked]


@dataclass(frozen=True)
class Large:
    """A small call, which `trust/test_large.py` repeats along one axis until an array passes 2^31 elements.

    Give that axis a length with the factor 7, so that an offset which wraps at a power of two lands on other values.
    """

    variant: str
    call: Callable
    make: Callable  # (rng) -> the small arguments
    axes: tuple | int = 0  # along which each argument repeats; None for one that does not
    result_axes: tuple | int = 0  # likewise, or SUMMED for a gradient that adds up the repeats
    goes_first: bool = False  # for the largest allocation, which must be made before the GPU's pool is fragmented


@dataclass(frozen=True)
class Limit:
    """A size limit of docs/ops.md. The call is only traced, so its arrays take no memory."""

    message: str  # how the error starts
    most: int
    call: Callable  # (n) -> a result if n is `most`, and the error if it is one more


@dataclass(frozen=True)
class WholeNumbers:
    """The keyword arguments of one call, with Python integers wherever the op takes them.

    `trust/test_usual_inputs.py` makes each too large for 32 bits. The fields group them by what must happen then.
    """

    values: dict  # gives what the same number gives as a float
    sizes: dict = field(default_factory=dict)  # is refused
    counts: dict = field(default_factory=dict)  # gives what any other large count gives
    indices: dict = field(default_factory=dict)  # gives what any other large index gives, or is refused
    fractions: dict = field(default_factory=dict)  # is refused or clamped
    may_refuse: bool = False  # whether the op reads integers as integers, and so may refuse any that does not fit

    @property
    def arguments(self):
        return self.values | self.sizes | self.counts | self.indices | self.fractions


@dataclass(kw_only=True)
class OpSpec:
    """All that the shared tests need to know about one public op.

    Each of `paths` is a generator `(rng, chosen)` for the sanitizers. It takes the op's kernels down each of their
    branches on small inputs, and yields a label and the result of each call. `chosen(*dtypes)` gives those of the
    dtypes that this run covers. Ops that share a kernel may list the same generator, and it runs once.
    """

    op: str = field(kw_only=False)
    cases: Sequence[Case] = ()
    paths: Sequence[Callable] = ()
    large: Sequence[Large] = ()
    limits: Sequence[Limit] = ()
    whole_numbers: WholeNumbers
    takes_integers: bool = True  # whether integer arrays may stand for its floating ones
    uses_shared_loop: bool = False  # if so, its number of elements is limited, and its batch size is not

    def __post_init__(self):
        self.cases = [replace(case, op=self.op) for case in self.cases]


def with_vjp(function, count=1):
    """The result, and its gradients for the first `count` arguments with itself as the cotangent."""

    def run(*args):
        result, pull = jax.vjp(lambda *moving: function(*moving, *args[count:]), *args[:count])
        return result, *pull(result)

    return run
