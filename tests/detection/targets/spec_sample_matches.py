import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as jo
from tests.inputs import labelled, raw_keys, scalar, spoil
from tests.op_spec import Case, Large, Limit, OpSpec, WholeNumbers


def paths(rng, chosen):
    """Each batch has images with many and few of either kind, and with none."""
    positive, negative = np.array([[0.3, 0.002, 0.9, 1, 0, 0], [0.6, 0.9, 0.002, 0, 1, 0]])[..., None]
    for n, size in [(0, 4), (33, 0), (31, 64), (2100, 512), (9001, 5000), (330_001, 256)]:
        status, matched, iou = labelled(rng, 6, n, positive=positive, negative=negative)
        found = jo.Matches(spoil(rng, status, 0.01), matched, iou)
        for key in None, jax.random.key(0), jax.random.split(jax.random.key(0), 6):
            yield (n, size), jo.sample_matches(found, key=key, num_samples=size)
    fractions = np.array([np.nan, -1, 2, np.inf, 0, 1])
    yield "wild fractions", jo.sample_matches(found, key=key, positive_fraction=fractions)


def sample_zeros(boxes=1, **options):
    return jo.sample_matches(
        jo.Matches(jnp.zeros(boxes, jnp.int32), jnp.zeros(boxes, jnp.int32), jnp.zeros(boxes)), key=None, **options
    )


SPEC = OpSpec(
    "sample_matches",
    cases=[
        Case(
            "keys",
            lambda status, matched, key, fraction: jo.sample_matches(
                jo.Matches(status, matched, None),
                key=key,
                num_samples=3,
                positive_fraction=fraction,
            ),
            lambda rng, n: (*labelled(rng, n, positive=0.4)[:2], raw_keys(rng), scalar(rng, 0.2, 0.9)),
            differentiable=False,
        )
    ],
    paths=[paths],
    large=[
        Large(
            "images",
            lambda status, matched, key: jo.sample_matches(jo.Matches(status, matched, status), key=key),
            lambda rng: (*labelled(rng, 7, 20_001)[:2], raw_keys(rng, 7)),
        )
    ],
    limits=[
        Limit("sample_matches: the number of boxes", 2**30, sample_zeros),
        Limit("sample_matches: num_samples", 2**30, lambda n: sample_zeros(num_samples=n)),
    ],
    whole_numbers=WholeNumbers(
        {"matches": jo.Matches([1, 0], [0, -1], None), "key": None},
        sizes={"num_samples": 2},
        fractions={"positive_fraction": 1},
    ),
)
