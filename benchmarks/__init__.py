"""Speed beside torchvision and plain JAX. Run with `make bench`."""
