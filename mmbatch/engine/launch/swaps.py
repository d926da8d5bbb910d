"""Puts mmbatch's parts in place of a config's stock ones."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope

from mmbatch.engine.launch.nodes import nested_dicts, type_name
from mmbatch.errors import InputError, check_flag
from mmbatch.hosts import find_host, names_with_role

_LOOPS = ('EpochBasedTrainLoop', 'IterBasedTrainLoop')
_SAMPLERS = ('MultiSourceSampler', 'DistributedBalancedSampler')
#: A key of the config, the stock part there, and ours.
Swap = tuple[str, str, str]


def swap_parts(cfg: Config, trains: bool = True) -> list[Swap]:
    """Change ``cfg``. With ``train_cfg.swap=False``, only the loop and the batch sampler."""
    if not (loop := cfg.get('train_cfg')):
        return []
    swaps = list(_swap_loop(loop)) if trains else []
    loader = cfg.get('train_dataloader') or {}
    swaps += _swap_grouping(loader)
    if check_flag('train_cfg.swap', loop.get('swap', True)):
        swaps += _swap_collate(loader)
        swaps += _swap_preprocessor(cfg)
    if trains and not str(loop.get('type')).startswith('mmbatch.'):
        loop.pop('swap', None)  # A loop of the user's own doesn't take it.
    return swaps


def swaps_table(swaps: list[Swap]) -> str:
    rows = [f'  {key:<42} {stock} -> {ours}' for key, stock, ours in swaps]
    head = 'mmbatch replaces these parts (--no-swap keeps all but the loop and the batch sampler):'
    return '\n'.join([head, *rows])


def _swap_loop(loop: dict[str, object]) -> Iterator[Swap]:
    if 'type' in loop:
        name = (
            _name(loop['type'])
            .removeprefix('mmengine.')
            .removeprefix('runner.')
            .removeprefix('loops.')
        )
    elif 'by_epoch' in loop:
        name = _LOOPS[not loop['by_epoch']]
    else:  # MMEngine can't train by such a config, but can test by it.
        return
    # Many base configs say by_epoch, which MMEngine refuses beside a type.
    if name.removeprefix('mmbatch.') in _LOOPS:
        loop.pop('by_epoch', None)
    if name in _LOOPS:
        loop['type'] = f'mmbatch.{name}'
        yield 'train_cfg', name, f'mmbatch.{name}'


def _swap_grouping(loader: dict[str, Any]) -> Iterator[Swap]:
    """A host's batch sampler would break the quotas of our sampler, which can group by itself."""
    sampler, batches = loader.get('sampler', {}), loader.get('batch_sampler', {})
    if not all(isinstance(part, dict) and 'type' in part for part in (sampler, batches)):
        return
    name, stock = type_name(sampler['type']), type_name(batches['type'])
    is_ours = _name(sampler['type']).startswith('mmbatch.') and name in _SAMPLERS
    if is_ours and stock in names_with_role('aspect_ratio_samplers'):
        loader['batch_sampler'] = None
        groups = sampler.setdefault('group_by_aspect', True)
        yield 'train_dataloader.batch_sampler', stock, f'mmbatch.{name}(group_by_aspect={groups})'


def _swap_collate(loader: dict[str, Any]) -> Iterator[Swap]:
    given = loader.get('collate_fn', {'type': 'pseudo_collate'})
    if loader.get('num_workers') and given == {'type': 'pseudo_collate'}:
        loader['collate_fn'] = {'type': 'mmbatch.fast_collate'}
        yield 'train_dataloader.collate_fn', 'pseudo_collate', 'mmbatch.fast_collate'


def _swap_preprocessor(cfg: Config) -> Iterator[Swap]:
    model = cfg.get('model')
    if not isinstance(model, Mapping) or not isinstance(
        given := model.get('data_preprocessor'), dict
    ):
        return
    scope = given.get('_scope_') or model.get('_scope_') or cfg.get('default_scope')
    augments = given.get('batch_augments')
    for place, augment in enumerate(augments if isinstance(augments, (list, tuple)) else ()):
        yield from _swap_module(augment, scope, f'model.data_preprocessor.batch_augments.{place}')
    if _packs_single_images(cfg, scope):
        yield from _swap_module(given, scope, 'model.data_preprocessor')


def _swap_module(part: object, scope: str | None, key: str) -> Iterator[Swap]:
    """Only the host's very class is swapped, and only if ours takes its options."""
    if not isinstance(part, dict) or not (find_host(scope) and 'type' in part):
        return
    with (
        DefaultScope.overwrite_default_scope(part.get('_scope_', scope)),
        suppress(InputError, TypeError),
    ):
        with MODELS.switch_scope_and_registry(part.get('_scope_', scope)) as registry:
            kind = registry.get(part['type']) if isinstance(part['type'], str) else part['type']
        host = find_host(getattr(kind, '__module__', None))
        if host and kind.__name__ in host.replaceable_modules.split():
            ours = f'mmbatch.{kind.__name__}'
            MODELS.build({**part, 'type': ours})
            part['type'] = ours
            yield key, kind.__name__, ours


def _packs_single_images(cfg: Config, scope: str | None) -> bool:
    """Our preprocessors take one image for each sample: no frames, scales or keypoints."""
    host = find_host(scope)
    loaders = [cfg.get(f'{part}_dataloader') for part in ('train', 'val', 'test')]
    nodes = [node for _, node in nested_dicts(loaders, '')]
    names = {type_name(node['type']) for node in nodes if 'type' in node}
    if host is None or any(node.get('aug_scales') for node in nodes):
        return False
    packers = {name for name in names if 'Pack' in name}
    is_loaded = not names.isdisjoint({'LoadImage', 'LoadImageFromFile'})
    return (
        is_loaded
        and packers == set(host.trace_modes.get('packing', '').split())
        and not any('Video' in name for name in names)
    )


def _name(given: Any) -> str:
    return given if isinstance(given, str) else f'{given.__module__}.{given.__name__}'
