"""Ops that sample a feature map bilinearly."""
