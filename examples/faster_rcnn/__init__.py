"""A small Faster R-CNN with a feature pyramid and a mask head: `python -m examples.faster_rcnn.train`.

It follows Ren et al., "Faster R-CNN" (2015), Lin et al., "Feature Pyramid Networks for Object Detection" (2017), and
He et al., "Mask R-CNN" (2017). The layers and the update are Flax and Optax, and `step` is where jax_ops comes in.
"""
