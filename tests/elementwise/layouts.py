"""Shapes that between them take the shared loop down each of its paths."""

# Shape, strides and offset, within 30,000 elements.
LAYOUTS = {
    "one element": ((1,), (1,), 5),
    "short": ((3,), (1,), 0),
    "whole strips": ((8192,), (1,), 0),
    "a tail": ((8195,), (1,), 0),
    "unaligned": ((8192,), (1,), 1),
    "reversed": ((5001,), (-1,), 5000),
    "every third": ((5001,), (3,), 0),
    "one value": ((5001,), (0,), 2),
    "aligned rows": ((70, 128), (160, 1), 16),
    "odd rows": ((70, 131), (133, 1), 0),
    "short rows": ((3001, 3), (4, 1), 0),
    "repeated rows": ((70, 128), (0, 1), 0),
    "repeated columns": ((70, 131), (1, 0), 0),
    "transposed": ((128, 192), (1, 128), 0),
    "transposed, ragged": ((100, 76), (1, 100), 0),
    "transposed, odd": ((131, 67), (1, 131), 0),
    "transposed into odd rows": ((128, 67), (1, 128), 0),
    "transposed from odd rows": ((67, 128), (1, 67), 0),
    "transposed and flipped": ((72, 80), (-1, -72), 72 * 80 - 1),
    "channels first": ((2, 3, 2000), (6000, 1, 3), 0),
    "channels last": ((2, 2000, 3), (6000, 1, 2000), 0),
    "batched transposes": ((3, 36, 5, 40), (7200, 1, 36, 180), 0),
    "many axes": ((2,) * 12, tuple(2**i for i in range(12)), 0),
}


# A shape, and one that broadcasts to it.
BROADCASTS = [
    ((70_001,), (70_001,)),
    ((200_003,), (1,)),
    ((1024, 256), (1, 256)),
    ((1031, 131), (1, 131)),
    ((40_000, 3), (1, 3)),
    ((2, 9000), (1, 9000)),
    ((1, 2, 30_000), (1, 2, 1)),
    ((300, 516), (300, 1)),
    ((5001, 7), (5001, 1)),
    ((33, 20, 64), (1, 20, 1)),
    ((9, 50, 36), (9, 1, 36)),
    ((500, 3, 2, 2), (1, 3, 1, 2)),
    ((3, 700, 2, 3), (3, 1, 2, 1)),
]
