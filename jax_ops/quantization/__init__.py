"""Scaled casts to float8 and float4, and back."""
