"""A small anchor-free detector of rotated boxes, in Flax and Optax: `python -m examples.oriented.train`.

Its targets follow Feng et al., "TOOD: Task-aligned One-stage Object Detection" (2021), as those of today's YOLO models
do. `step` is where jax_ops comes in.
"""
