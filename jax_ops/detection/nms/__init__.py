"""Suppression, and gathering by its padded indices."""
