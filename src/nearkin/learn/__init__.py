"""Models that learn from the labels: tuning, feature weights, prototypes, editing and text."""
