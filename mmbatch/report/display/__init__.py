"""The tables and figures of ``inspect`` and ``check``."""
