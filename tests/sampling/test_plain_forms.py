"""Rounding decides which pixels a point reads, so the plain forms must round as the kernels do."""

import itertools

import jax
import numpy as np
import pytest

import jax_ops as jo
from jax_ops.sampling.perspective import perspective
from jax_ops.sampling.roi_align import geometry as roi_geometry
from tests.inputs import assert_close, f32, normal

COUNT, SIZE, MAP = 8, (3, 5), (1, 9, 11)


def lattice_rois(rng):
    return f32(rng.integers(-4, 26, (COUNT, 4)) / 2)


def lattice_quads(rng):
    origin, across, down = rng.integers(-2, 9, (3, COUNT, 2))
    return f32(np.stack([origin, origin + across, origin + across + down + rng.integers(2), origin + down], 1))


@pytest.mark.parametrize(
    ("primitives", "geometry", "draw"),
    [
        (
            roi_geometry.upright_primitives,
            roi_geometry.RoiGeometry(SIZE, False, sampling_ratio=2, aligned=False),
            lattice_rois,
        ),
        (
            roi_geometry.upright_primitives,
            roi_geometry.RoiGeometry(SIZE, False, sampling_ratio=0, aligned=True),
            lattice_rois,
        ),
        (perspective._primitives, perspective._QuadGeometry(SIZE, False, keep_aspect=True), lattice_quads),
    ],
    ids=["fixed", "adaptive", "perspective"],
)
def test_nan_and_infinity_reach_what_they_reach_in_the_kernel(device, rng, primitives, geometry, draw):
    """In each primitive, with each set of tangents. Many points lie on a pixel or within rounding of one."""

    @jax.jit
    def solve_all(terms):
        found = {}
        for target, given in itertools.product(["pooled", "map", "x", "y"], ["", "x", "y", "xy"]):
            if target not in given:
                params = {"map_sizes": (MAP,)} if target == "map" else {}
                left_out = {axis: None for axis in "xy" if axis not in given}
                found[target, given] = primitives.solve(target, terms | left_out, geometry, **params)
        return found

    def spoiled(*shape):
        wild = rng.choice(f32([np.nan, np.inf]), shape)
        return np.where(rng.random(shape) < 0.01, wild, normal(rng, *shape))

    for _ in range(40):
        terms = {"map": [spoiled(*MAP, 2)], "pooled": spoiled(COUNT, *SIZE, 2), "regions": draw(rng), "scale": f32(1)}
        terms |= {axis: normal(rng, COUNT, *geometry.tangent_shape()) for axis in "xy"}
        terms["x"][0], terms["x"][1], terms["y"][2] = 0, 1, np.nan  # at one rate, neighbours' derivatives cancel
        with jo.options(implementation="kernel"):
            expected = solve_all(terms)
        with jo.options(implementation="xla"):
            got = solve_all(terms)
        # A result's few finite entries may be small differences of terms near 1, which then set the scale of rounding.
        assert_close(*jax.tree.map(lambda x: np.append(x, 1), (got, expected)))
