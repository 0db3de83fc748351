"""One module for each file format. `io.reading` holds the table that selects among them."""
