"""The self-tuning models for tables: feature weights, additive scores and model selection."""
