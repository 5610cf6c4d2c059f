"""The post-processing of a detector's head."""
