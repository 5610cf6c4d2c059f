"""Sampling a map at points: `grid_sample`, `deformable_attention` and `deform_conv`."""
