"""The config's key ``mmbatch_data``, and the class names that a checkpoint was trained with.

The key is a stored format: it is in the saved config and in every checkpoint. In version 1 it has

- ``content``: the data file, with absolute paths, as JSON. A dict would not do, because MMEngine
  sorts a dict's keys when it saves a config, and can't write a key such as ``class``.
- ``classes`` and ``keypoints``: the model's names, in order, once the config has been adapted.
- ``skeleton``: for a pose model, the ``metainfo`` that the config had before it was adapted,
  as JSON.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from typing import Any, NamedTuple

from mmengine.config import Config

from mmbatch.errors import InputError

KEY = 'mmbatch_data'
VERSION = 1


class Names(NamedTuple):
    """The names of a trained model's outputs, and the content of its data file if it had one."""

    classes: list[str] | None
    keypoints: list[str] | None
    content: Mapping[str, Any]


def record_data(cfg: Config, data: str | PathLike[str] | Mapping[str, Any]) -> None:
    """Read a data file or an export's path, and put its content into the config."""
    from mmbatch.datasets.sources.data_file import read_data_file

    earlier = recorded_data(cfg) or {}
    cfg[KEY] = {'version': VERSION, 'content': json.dumps(read_data_file(data).to_dict())}
    if 'skeleton' in earlier:
        cfg[KEY].skeleton = earlier['skeleton']


def recorded_data(cfg: Config | Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the value of the config's key, or None if the config was not given any data."""
    if (stored := cfg.get(KEY)) is None:
        return None
    version = stored.get('version') if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"A newer mmbatch saved this config's {KEY}, in version {version}. This release reads "
            f'version {VERSION}. Upgrade mmbatch.'
        )
    with suppress(KeyError, TypeError, ValueError):
        if version == VERSION and isinstance(json.loads(stored['content']), dict):
            return stored
    raise InputError(
        f"The config's {KEY} is not as mmbatch wrote it. Remove it, and give the data with --data."
    )


def read_names(checkpoint: str) -> Names:
    """Return the names in a checkpoint of mmbatch's or of a host's."""
    from mmengine.runner import CheckpointLoader

    from mmbatch.engine.checkpoint.reading import read_checkpoint, read_config_values

    if '://' in checkpoint:
        stored = CheckpointLoader.load_checkpoint(checkpoint, map_location='cpu')
    else:
        stored = read_checkpoint(os.path.expanduser(checkpoint))
    meta = stored.get('meta') or {}
    if ours := recorded_data(read_config_values(str(meta.get('cfg', '')))):
        return Names(ours.get('classes'), ours.get('keypoints'), json.loads(ours['content']))
    known = meta.get('dataset_meta') or meta  # Before MMEngine, the names were in `meta` itself.
    known = known[0] if isinstance(known, list) else known  # mmdet may give one for each source.
    classes = known.get('classes') or known.get('CLASSES') or ()
    keypoints = known.get('keypoint_id2name') or {}
    return Names(
        # mmpose's CLASSES are not names, but the categories of an annotation file.
        [name for name in classes if isinstance(name, str)] or None,
        [keypoints[number] for number in sorted(keypoints)] or None,
        {},
    )


def read_resumed_names(checkpoint: str | None, work_dir: str) -> Names | None:
    """Return the names in the checkpoint to resume, or else in the work folder's newest.

    None means that there is none to read. The resume itself reports that, and a command such as
    ``inspect`` must not: a saved config still names the file that its run once resumed from.
    """
    from mmbatch.engine.checkpoint.manager import CheckpointIndex

    index = CheckpointIndex.read(os.path.abspath(work_dir))
    saved = [] if index.last is None else [index.last, *(e.path for e in reversed(index.entries))]
    for path in filter(None, [checkpoint] if checkpoint else saved):
        with suppress(InputError):
            return read_names(str(path))
    return None
