"""What a plan will do: tables and plots."""
