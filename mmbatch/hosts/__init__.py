"""One module for each host or trainer, with its table and all patching of it.

The tables name classes as text, because mmbatch never imports a host.
"""

from functools import cache

from mmbatch.hosts import (
    accelerate,
    builtin,
    lightning,
    mmcv,
    mmdet,
    mmengine,
    mmpose,
    mmpretrain,
    mmseg,
    mmyolo,
    torch,
)
from mmbatch.hosts.host import Host, Role, TraceMode

HOSTS = (
    builtin.HOST,
    torch.HOST,
    mmengine.HOST,
    mmcv.HOST,
    mmpose.HOST,
    mmdet.HOST,
    mmseg.HOST,
    mmpretrain.HOST,
    mmyolo.HOST,
    lightning.HOST,
    accelerate.HOST,
)
PARTNER_METHODS = tuple(host.partner_method for host in HOSTS if host.partner_method)
#: Stored fingerprints depend on these.
LABEL_FIELDS = sorted(name for host in HOSTS for name in host.labels.split())
#: The one table of target fields: each name's kind.
FIELD_KINDS = {
    n: kind for host in HOSTS for kind, names in host.fields.items() for n in names.split()
}
_BY_PACKAGE = {host.package: host for host in HOSTS}


def find_host(module: str | None) -> Host | None:
    """The host of a scope, or of the package that a module belongs to."""
    return _BY_PACKAGE.get(str(module).partition('.')[0])


def listed_trace_mode(kind: type) -> TraceMode | None:
    """The way of this very class. A subclass or a namesake has none."""
    host = find_host(kind.__module__)
    listed = host.trace_modes.items() if host else ()
    return next((way for way, names in listed if kind.__name__ in names.split()), None)


def has_class_name(thing: object, *names: str) -> bool:
    """Whether its class, or one of that class's bases, has one of these names."""
    return any(base.__name__ in names for base in type(thing).__mro__)


def has_role(thing: object, role: Role) -> bool:
    """Whether it is of a class that a host lists under ``role``."""
    return has_class_name(thing, *names_with_role(role))


@cache
def names_with_role(role: Role) -> frozenset[str]:
    return frozenset(name for host in HOSTS for name in getattr(host, role).split())
