"""Saves a run, and resumes it from a checkpoint. Start reading at ``save_and_restore.py``."""
