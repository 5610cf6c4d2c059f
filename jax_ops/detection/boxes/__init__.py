"""Box formats, coding, anchors and overlaps."""
