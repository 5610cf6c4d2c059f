"""A small deformable detection transformer, in Flax and Optax: `python -m examples.deformable_detr.train`.

It follows the two-stage model with box refinement of Zhu et al., "Deformable DETR" (2021). `attention` and `step` are
where jax_ops comes in.
"""
