"""Speed beside torchvision and plain JAX. `README.md` in this folder says how to run it and to publish its figures."""
