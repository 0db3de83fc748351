"""Results as aligned text and as HTML tables. It imports no model, so every layer can use it."""
