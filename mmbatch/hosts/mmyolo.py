"""What mmbatch knows about mmyolo."""

from mmbatch.hosts.host import Host

HOST = Host('mmyolo', mixing_transforms='BaseMixImageTransform')
