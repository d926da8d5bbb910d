"""Storing and reading a teacher's label maps."""
