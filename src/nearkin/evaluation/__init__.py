"""Model evaluation: validation protocols, held-out predictions and their scores."""
