"""Strided layouts: views, their copies, and overlap-add."""
