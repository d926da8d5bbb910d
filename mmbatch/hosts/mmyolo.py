"""The table for mmyolo."""

from mmbatch.hosts.host import Host

HOST = Host('mmyolo', mixing_transforms='BaseMixImageTransform')
