"""What is particular to MMEngine's internals, to a host or to another trainer."""
