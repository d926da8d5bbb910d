"""``mmbatch check``: finds damaged files and wrong labels."""
