"""Straightening of quadrilaterals."""
