"""What the examples that train a detector share: the scenes, a backbone, the update, the loop, scores and pictures.

An example hands `loop.train` a `Recipe` of its own jitted functions.
"""
