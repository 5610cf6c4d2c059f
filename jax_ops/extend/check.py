"""Puts an op through the rules for every op, and says which one it breaks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.core.checks import Checks
from jax_ops.extend import trials
from jax_ops.extend.define import runs_on
from jax_ops.extend.derivative_trials import derivative, forward_mode, second_order_in_a_loop
from jax_ops.extend.subject import NotApplicableError, Subject

_check = Checks("check_op")

# In the order in which a fault is best named, each with the usual cause of a wrong answer.
_RULES: dict[str, tuple[Callable[[Subject], None], str]] = {
    "repeatable": (trials.repeatable, "Look for a race, float atomics, or memory that is read before it is written."),
    "reference": (
        trials.reference,
        "Check the kernel's arithmetic and indexing, and that the reference allows for any batch axes in args.",
    ),
    "jit": (trials.jit, "Its Python code must not depend on whether arrays are traced."),
    "gradients": (partial(derivative, order=1), "Check its jvp, transpose or vjp rule."),
    "vmap": (
        trials.vmap,
        "Check that the kernel keeps items apart and finds each through `operand[item]`. Derivative rules get whole "
        "batches, so they must reduce over the core axes only.",
    ),
    "forward mode": (forward_mode, "Check that its transpose or vjp rule is the transpose of its jvp rule."),
    "second order": (partial(derivative, order=2), "Check the rules of the ops that its own rules call."),
    "large batch": (trials.large_batch, "Look for a race between threads, such as items that share scratch."),
    "control flow": (trials.control_flow, "It must be a pure function of its operands."),
    "second order in a loop": (
        second_order_in_a_loop,
        "JAX drops a custom_jvp there, so the function under it must have the same derivatives.",
    ),
    "sharding": (trials.sharding, "Batch items must be independent, and custom calls must come from define_op."),
    "unaligned operands": (trials.unaligned, "Test a pointer before a vector load."),
    "empty batch": (trials.empty_batch, "Check its shape rule."),
    "hostile values": (trials.hostile_values, "It reads or writes outside its own batch item."),
    "plain form": (trials.plain_form, "Its plain form must compute what its kernel does."),
    "export": (trials.export, "Its rules must allow a symbolic batch size."),
    "platforms agree": (trials.platforms_agree, "The two kernels must do the same arithmetic."),
}


@dataclass(frozen=True)
class Report:
    """The rules that held, and why each of the others could not be tried, all as `"rule on platform"`."""

    passed: tuple[str, ...]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        return "\n".join(
            [f"{len(self.passed)} checks passed.", *(f"Skipped {k}: {v}" for k, v in self.skipped.items())]
        )


def check_op(
    op: Callable[..., Any],
    /,
    *args: Any,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    skip: Collection[str] = (),
    **attributes: Any,
) -> Report:
    """Tries an op under each of JAX's transformations, on every platform present.

    Args:
        op: From `define_op`, or any other function of arrays.
        *args: Small operands, at which the op is smooth.
        reference: The same function in `jax.numpy` or NumPy, with the same attributes. It gets `args` whole.
        tolerance: How far floats may differ, as a share of the largest. The default follows the coarsest dtype.
        skip: Names of rules to leave out.
        **attributes: The op's. Bind one that is named like an option here with `functools.partial`.

    Returns:
        A report with the fields `passed` and `skipped`, which prints as a summary.

    Raises:
        AssertionError: For the first rule that breaks, with its name and a likely cause.

    Examples:
        >>> report = jo.extend.check_op(jo.multiply, jnp.arange(3.0), jnp.ones(3), reference=jnp.multiply)
        >>> "gradients on cpu" in report.passed
        True
    """
    if not callable(op):
        _check.fail(TypeError, "op", "be callable", type(op).__name__)
    left_out = [_check.choice("each of skip", rule, _RULES) for rule in ([skip] if isinstance(skip, str) else skip)]
    if {"second order", "control flow"} & set(left_out):
        left_out.append("second order in a loop")
    given = {i: np.asarray(jnp.asarray(_check.operand(f"args[{i}]", x))) for i, x in enumerate(args) if x is not None}
    if not given:
        _check.fail(TypeError, "args", "hold at least one array", args)

    def of_arrays(function: Callable[..., Any], *arrays: Any) -> list[Any]:
        placed = dict(zip(given, arrays, strict=True))
        return jax.tree.leaves(function(*(placed.get(i) for i in range(len(args))), **attributes))

    present = ["cpu", *["cuda"] * (jax.default_backend() == "gpu")]
    platforms = [platform for platform in present if runs_on(op, platform)]
    name = getattr(op, "__name__", "the op")
    if not platforms:
        raise RuntimeError(f"check_op: {name} has only a CUDA kernel, and JAX sees no GPU.")
    passed, skipped = [], {f"all on {p}": "it has no kernel there." for p in present if p not in platforms}
    plain = None if reference is None else partial(of_arrays, reference)
    if plain is not None:
        plain(*map(jnp.asarray, given.values()))  # an error in the reference is not the op's
    for platform in platforms:
        subject = Subject(partial(of_arrays, op), list(given.values()), plain, platform, platforms, tolerance)
        for rule, (trial, cause) in _RULES.items():
            try:
                if rule in left_out:
                    raise NotApplicableError("it is in skip.")
                with (
                    jax.default_device(jax.local_devices(backend=platform)[0]),
                    jax.default_matmul_precision("highest"),
                ):
                    trial(subject)
                passed.append(f"{rule} on {platform}")
            except NotApplicableError as reason:
                skipped[f"{rule} on {platform}"] = str(reason)
            except Exception as error:
                text = " ".join([str(error), *getattr(error, "__notes__", ())])
                detail = f"{text} {cause}" if isinstance(error, AssertionError) else f"{type(error).__name__}: {text}"
                raise AssertionError(f"check_op: {name} breaks the rule '{rule}' on {platform}. {detail}") from error
    return Report(tuple(passed), skipped)
