"""``make check-device``: whether mmbatch is right and fast on this machine's accelerator."""
