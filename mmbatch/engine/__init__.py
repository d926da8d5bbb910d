"""Train loops, resume and the launcher."""
