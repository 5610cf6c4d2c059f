"""Detection ops. Private: their public names are in `jax_ops` itself."""
