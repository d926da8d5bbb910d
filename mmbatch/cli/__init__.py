"""The commands of ``mmbatch``."""
