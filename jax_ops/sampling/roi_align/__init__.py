"""Pooling of upright regions."""
