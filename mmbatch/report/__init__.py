"""``mmbatch inspect`` and ``mmbatch check``, with their tables and figures."""
