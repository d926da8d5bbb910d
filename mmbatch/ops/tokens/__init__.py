"""Token targets and their loss."""
