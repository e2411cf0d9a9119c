"""Models by name: one file per source, and what they share."""
