"""Casts and arithmetic."""
