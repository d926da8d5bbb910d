"""The transform that gives a sample its label map."""

import contextlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from mmbatch.errors import DamagedFileError, InputError
from mmbatch.hosts.call_stack import calling_pipeline
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.label_maps.files import (
    map_name,
    map_names,
    missing_map,
    present_maps,
    read_map,
)
from mmbatch.label_maps.manifest import Manifest
from mmbatch.label_maps.store import MapStore
from mmbatch.registry import TRANSFORMS
from mmbatch.storage.images import read_image
from mmbatch.storage.text import normal_name
from mmbatch.transforms.geometry import LABEL_MAP, begin_record, guard_transforms

#: How many images under new names are read before a run, to see whether they have maps.
_STRANGERS_READ = 200


@TRANSFORMS.register_module()
class LoadLabelMap:
    """Loads the image's label map, for ``PackClsInputs`` to fit to the augmented image.

    It may stand anywhere before the packing. It has every step of its pipeline watched, so that
    one that moves pixels without recording how is an error.

    Args:
        root: A folder that ``mmbatch label`` wrote, or the published LV-ViT or ReLabel maps.
    """

    records_moves = True

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = os.path.expanduser(root)
        if not os.path.isdir(self.root):
            raise InputError(
                f'The label-map folder {self.root} does not exist. Make it with '
                f'`mmbatch label IMAGES {self.root} --teacher TEACHER`.'
            )
        self.manifest = Manifest.read(self.root)
        self._store = None
        if self.manifest and self.manifest.format_version > 1:
            self._store = MapStore(Path(self.root), self.manifest)
        self._bound = False

    def __call__(self, results: Results) -> Results:
        if not self._bound and (caller := calling_pipeline())[0] is not None:
            self.bind_to(*caller)
        begin_record(results)
        name = results.get('img_name') or '/'.join(PurePath(results['img_path']).parts[-2:])
        results[LABEL_MAP] = self._read(results, name)
        if self.manifest:
            results['num_classes'] = self.manifest.num_classes
        return results

    def bind_to(self, pipeline: object, dataset: object) -> None:
        """Watch the pipeline's steps, and check the dataset's classes, if it names them."""
        if self.manifest and (classes := getattr(dataset, 'metainfo', {}).get('classes')):
            self._refuse(self.manifest.class_difference([normal_name(str(c)) for c in classes]))
        guard_transforms(pipeline)
        self._bound = True

    def check_images(
        self, folder: str, names: Sequence[str], labels: Sequence[int], named: bool
    ) -> None:
        """Find now what would otherwise stop the run when it reached the sample."""
        if self.manifest and not named:
            self._refuse(_id_difference(self.manifest, names, labels))
        command = shlex.join(['mmbatch', 'label', folder, self.root])
        if self._store:
            self._check_strangers(self._store, folder, names, command)
            return
        wanted = map_names(names)
        if outside := [image for image in names if image.startswith('../')]:
            raise InputError(
                f'{outside[0]} is outside the image folder, so it has no place in {self.root}. '
                'Set data_root to a folder that holds all the images.'
            )
        if missing := wanted.keys() - present_maps(self.root, wanted):
            raise missing_map(os.path.join(self.root, min(missing)), len(missing) - 1, command)

    def _read(self, results: Results, name: str) -> np.ndarray:
        if self._store is None:
            return read_map(os.path.join(self.root, map_name(name)), self.manifest)
        path = os.fspath(results['img_path'])
        if (number := self._store.find(path, name)) is None:
            raise self._unlabelled(path, 'mmbatch label')
        return self._store.read(number)

    def _check_strangers(
        self, store: MapStore, folder: str, names: Sequence[str], command: str
    ) -> None:
        strangers = store.strangers(names)
        for name in strangers[:: len(strangers) // _STRANGERS_READ + 1]:
            if store.find(path := os.path.join(folder, name), name) is None:
                with contextlib.suppress(DamagedFileError):  # The loader passes over it.
                    raise self._unlabelled(path, command)

    def _unlabelled(self, path: str, command: str) -> InputError:
        read_image(path)  # A damaged image is told as such.
        return InputError(
            f'{self.root} has no label map for {path}, which is new or has changed. Run '
            f'`{command}` with the same teacher; it makes only what is missing.'
        )

    def _refuse(self, difference: str | None) -> None:
        if difference and self.manifest:
            raise InputError(
                f'The label maps in {self.root} are from the teacher {self.manifest.teacher}, '
                f"whose classes are not the dataset's: {difference}. Train a teacher on this "
                "dataset and label with it. If the folders are named after the teacher's classes, "
                f'give the dataset classes={self.root!r}.'
            )

    def __repr__(self) -> str:
        return f'LoadLabelMap({self.root!r})'


def _id_difference(manifest: Manifest, names: Sequence[str], labels: Sequence[int]) -> str | None:
    """Bare ids name no class, but the folders that their images are in may."""
    if max(labels) >= manifest.num_classes:
        return f'the teacher has {manifest.num_classes} classes and a label is {max(labels)}'
    taught = {name: place for place, name in enumerate(manifest.classes or ())}
    used: dict[str, set[int]] = {}
    for name, label in zip(names, labels, strict=True):
        used.setdefault(name.partition('/')[0], set()).add(label)
    for folder, ids in used.items():
        place = taught.get(normal_name(folder))
        if place is not None and place not in ids:
            return f'{folder!r} is class {place} to the teacher and {min(ids)} in the list'
    return None
