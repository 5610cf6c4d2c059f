"""Pooling of upright and rotated regions."""
