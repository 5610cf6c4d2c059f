"""The machinery under every op. Private."""
