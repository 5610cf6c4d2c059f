"""Matching and sampling for training."""
