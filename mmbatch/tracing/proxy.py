"""Proxies: objects that share all attributes with an original, but have other methods.

A change to an attribute of either one shows in both. The original's class is never changed.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, TypeVar

T = TypeVar('T')


def make_proxy(original: T, methods: Mapping[str, object]) -> T:
    """Return a proxy of ``original``, in a new subclass that adds ``methods``."""
    cls = type(original)
    namespace = {
        **methods,
        '__module__': cls.__module__,
        'mmbatch_original': [original],
        # The original's open files must stay open when the proxy is freed.
        '__del__': lambda self: None,
        # A sample may refer to a proxy. It is pickled and copied as the original.
        '__reduce_ex__': lambda self, _: (itemgetter(0), ([original],)),
    }
    proxy: T = object.__new__(type(cls)(cls.__name__, (cls,), namespace))  # type: ignore[misc]
    proxy.__dict__ = vars(original)
    return proxy


def unproxied(value: T) -> T:
    """Return the original if ``value`` is a proxy, and otherwise ``value``."""
    return vars(type(value)).get('mmbatch_original', [value])[0]


def attribute_view(name: str, convert: Callable[[Any], object]) -> property:
    """Return a property for a proxy, which passes a shared attribute through ``convert``."""
    return property(
        lambda self: convert(vars(self).get(name)),
        lambda self, value: vars(self).__setitem__(name, unproxied(value)),
    )
