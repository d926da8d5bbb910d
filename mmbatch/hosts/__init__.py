"""One module for each host or trainer, with its table and the workarounds that it needs.

A host is an OpenMMLab package, such as mmdet, whose configs mmbatch runs. Its ``Host`` table names
its classes as strings, so that mmbatch works without the host. Importing this package imports
neither torch, NumPy nor MMEngine, so that ``mmbatch doctor`` runs without them.

A config of an unknown host already trains, with its own transforms. To add a host:

1. Write ``hosts/<package>.py`` with ``HOST = Host('<package>', ...)``, and add it to ``_MODULES``
   below. ``hosts/host.py`` describes each field. Start with the dataset wrappers, which the
   samplers look through, and ``fields``, which the resizes read. All hosts share one table of
   fields and one list of classes for each role, so a name must mean the same in every host.
2. In the same change, list in ``stateful_attributes`` every attribute in which the host's hooks
   keep state. Checkpoints store all attributes of an unknown package's hooks, but only the listed
   ones of a host's. They also trust a host's samplers to follow their seed and epoch. If one
   doesn't, add it to ``samplers/host_samplers.py``.
3. For faster loading, list its transforms in ``trace_modes``. ``tracing/transforms.py`` says what
   each mode needs. Add its pipelines to ``tests/tracing/test_same_samples.py`` and its releases to
   ``tests/tracing/update_tested_hashes.py``, and run that script. Other code is never swapped.
4. Put each workaround for the package into its module. Call it from ``mmbatch.compat.apply``, or
   from the train loop if it needs the built model.
5. Add each of its private names that mmbatch uses to ``hosts/private_names.py``, under a feature
   that calls ``require_private_names`` when it starts.
6. Add the package to ``cli/doctor.py``. Test a short run and a resume in ``tests/hosts/``, and add
   a section to ``docs/hosts.md``.

Code that understands a host's own data structures is not in the tables. Extend it if the new host
has others: labels in ``datasets/labels.py`` and ``datasets/checks/``, metrics in ``evaluation/``,
boxes and masks in ``tracing/``, and padding in ``models/padding.py``.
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
#: The fields that hold labels. Checkpoints store a hash of their values. A new name changes that
#: hash for every dataset that has such a field, and then its checkpoints are refused.
LABEL_FIELDS = sorted({name for host in HOSTS for name in host.labels.split()})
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
