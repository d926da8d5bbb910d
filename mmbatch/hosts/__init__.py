"""One module for each host or trainer, with its table and all patching of it.

A host is an OpenMMLab package, such as mmdet, whose configs mmbatch runs. Its ``Host`` table names
its classes as strings, because mmbatch never imports a host. Importing this package imports
neither torch, NumPy nor MMEngine, so that ``mmbatch doctor`` runs without them.

A config of an unknown host already trains, with its own transforms. To add a host:

1. Write ``hosts/<package>.py`` with ``HOST = Host('<package>', ...)``, and add it to ``_MODULES``
   below. ``hosts/host.py`` describes each field. Start with the dataset wrappers, ``labels`` and
   ``fields``, which the samplers and the resizes read. Note the comment on ``LABEL_FIELDS``.
2. List the attributes in which its hooks and modules keep state, in ``stateful_attributes``.
3. For faster loading, list its transforms in ``trace_modes``, and add its pipelines to
   ``tests/tracing/test_same_samples.py``. Then regenerate ``tracing/tested_hashes.py``, whose
   docstring gives the command. Code that is not on that list is never swapped.
4. Put each workaround for the package into its module, and call it from ``mmbatch.compat.apply``.
5. Add each of its private names that mmbatch uses to ``hosts/private_names.py``.
6. Test a short run and a resume in ``tests/hosts/``, and add a section to ``docs/hosts.md``.
"""

from functools import cache
from importlib import import_module

from mmbatch.hosts.host import Host, Role, TraceMode

#: The modules of this package that have a ``HOST`` table.
_MODULES = (
    'builtin', 'torch', 'mmengine', 'mmcv', 'mmpose', 'mmdet', 'mmseg', 'mmpretrain', 'mmyolo',
    'lightning', 'accelerate',
)  # fmt: skip
HOSTS: list[Host] = [import_module(f'{__name__}.{name}').HOST for name in _MODULES]
PARTNER_METHODS = tuple(host.partner_method for host in HOSTS if host.partner_method)
#: The fields that hold labels. Checkpoints store a hash of them, so a change here breaks resumes.
LABEL_FIELDS = sorted(name for host in HOSTS for name in host.labels.split())
#: The kind of each target field, such as 'boxes' for 'gt_bboxes'.
FIELD_KINDS = {
    n: kind for host in HOSTS for kind, names in host.fields.items() for n in names.split()
}
_BY_PACKAGE = {host.package: host for host in HOSTS}


def find_host(module: str | None) -> Host | None:
    """Return the host for a scope's name, or for the name of a module in the host's package."""
    return _BY_PACKAGE.get(str(module).partition('.')[0])


def listed_trace_mode(cls: type) -> TraceMode | None:
    """Return the trace mode of this exact class. A subclass or another package's has none."""
    host = find_host(cls.__module__)
    listed = host.trace_modes.items() if host else ()
    return next((mode for mode, names in listed if cls.__name__ in names.split()), None)


def has_class_name(obj: object, *names: str) -> bool:
    """Return whether the object's class, or one of its bases, has one of these names."""
    return any(base.__name__ in names for base in type(obj).__mro__)


def has_role(obj: object, role: Role) -> bool:
    """Return whether a host lists the object's class, or one of its bases, under ``role``."""
    return has_class_name(obj, *names_with_role(role))


@cache
def names_with_role(role: Role) -> frozenset[str]:
    return frozenset(name for host in HOSTS for name in getattr(host, role).split())
