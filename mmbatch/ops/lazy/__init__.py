"""Images that are described first, and rendered once."""
