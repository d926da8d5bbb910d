"""A report's tables and pictures."""
