"""What a plan will do."""
