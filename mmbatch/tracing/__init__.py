"""Runs the steps of a host's pipeline on pictures, without changing them."""
