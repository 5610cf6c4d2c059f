"""Right rules for the probe `scale(x[n], factor)`."""

from jax_ops import extend


def reference(x, factor, **_):
    return x * factor[..., None]


def vjp(operands, cotangent, **_):
    x, factor = operands
    return reference(cotangent, factor), (cotangent * x).sum(-1)


def jvp(operands, tangents, **_):
    return reference(tangents[0], operands[1]) + reference(operands[0], tangents[1])


def bilinear(define):
    """The op, with rules that bind it again."""

    def transpose(operands, cotangent):
        x, factor = operands
        return (op(cotangent, factor), None) if isinstance(x, extend.Linear) else (None, (cotangent * x).sum(-1))

    op = define(plain=reference, jvp=lambda p, t: op(t[0], p[1]) + op(p[0], t[1]), transpose=transpose)
    return op
