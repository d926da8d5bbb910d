"""The transform that gives a sample its label map."""

import contextlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from mmbatch.context import call_stack_module
from mmbatch.errors import DamagedFileError, InputError
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.label_maps.files import check_maps_exist, map_name, read_map
from mmbatch.label_maps.manifest import Manifest
from mmbatch.label_maps.store import MapStore
from mmbatch.registry import TRANSFORMS
from mmbatch.storage.images import read_bgr
from mmbatch.storage.text import normalize_accents
from mmbatch.transforms.geometry import LABEL_MAP, guard_transforms, start_recording_moves

#: Before a run, up to this many images with unknown names are read to see whether they have maps.
_MAX_UNKNOWN_CHECKED = 200


@TRANSFORMS.register_module()
class LoadLabelMap:
    """Loads an image's label map for token labeling (Jiang et al. 2021).

    It reads ``img_path`` and adds ``label_map``: the teacher's top k scores and class ids on a grid
    over the image, (2, k, H, W). ``PackClsInputs`` then fits the map to the augmented image.

    It may be anywhere before the packing. It also guards the other transforms of its pipeline: one
    that moves pixels without recording how raises an error.

    Args:
        root: A folder that ``mmbatch label`` wrote, or the published LV-ViT or ReLabel maps.

    Example:
        >>> import os
        >>> import torch
        >>> from mmbatch import LoadLabelMap
        >>> os.makedirs('maps/cat')
        >>> scores, class_ids = torch.rand(5, 9, 9), torch.randint(10, (5, 9, 9))
        >>> torch.save(torch.stack([scores, class_ids]), 'maps/cat/1.pt')
        >>> LoadLabelMap('maps')(dict(img_path='images/cat/1.jpg'))['label_map'].shape
        (2, 5, 9, 9)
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
        # A user's own dataset may keep its Compose anywhere, so that nothing has called bind_to.
        if not self._bound and (found := call_stack_module().calling_pipeline())[0] is not None:
            self.bind_to(*found)
        start_recording_moves(results)
        name = results.get('img_name') or '/'.join(PurePath(results['img_path']).parts[-2:])
        results[LABEL_MAP] = self._read(results, name)
        if self.manifest:
            results['num_classes'] = self.manifest.num_classes
        return results

    def bind_to(self, pipeline: object, dataset: object) -> None:
        """Guard the pipeline's transforms, and compare the dataset's classes with the teacher's."""
        if self.manifest and (classes := getattr(dataset, 'metainfo', {}).get('classes')):
            self._check_classes(
                self.manifest.class_difference([normalize_accents(str(c)) for c in classes])
            )
        guard_transforms(pipeline)
        self._bound = True

    def check_images(
        self, folder: str, names: Sequence[str], labels: Sequence[int], named: bool
    ) -> None:
        """Check before training that the images have maps, and that their labels fit the teacher.

        Args:
            named: Whether the dataset has class names, which ``bind_to`` compares.
        """
        if self.manifest and not named:
            self._check_classes(_id_difference(self.manifest, names, labels))
        command = shlex.join(['mmbatch', 'label', folder, self.root])
        if self._store:
            self._check_unknown_names(self._store, folder, names, command)
        else:
            check_maps_exist(self.root, names, command)

    def _read(self, results: Results, name: str) -> np.ndarray:
        if self._store is None:
            return read_map(os.path.join(self.root, map_name(name)), self.manifest)
        path = os.fspath(results['img_path'])
        if (number := self._store.find(path, name)) is None:
            raise self._no_map_error(path, 'mmbatch label')
        return self._store.read(number)

    def _check_unknown_names(
        self, store: MapStore, folder: str, names: Sequence[str], command: str
    ) -> None:
        unknown = store.unknown_names(names)
        for name in unknown[:: len(unknown) // _MAX_UNKNOWN_CHECKED + 1]:
            if store.find(path := os.path.join(folder, name), name) is None:
                with contextlib.suppress(DamagedFileError):  # The loader will skip it.
                    raise self._no_map_error(path, command)

    def _no_map_error(self, path: str, command: str) -> InputError:
        read_bgr(path)  # Raises the more useful error if the image is damaged.
        return InputError(
            f'{self.root} has no label map for {path}, which is new or has changed. Run '
            f'`{command}` with the same teacher; it makes only what is missing.'
        )

    def _check_classes(self, difference: str | None) -> None:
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
    """Describe how labels without class names conflict with the teacher's classes, if they do.

    An image's top-level folder is taken as its class name, if the teacher has such a class.
    """
    if max(labels) >= manifest.num_classes:
        return f'the teacher has {manifest.num_classes} classes and a label is {max(labels)}'
    teacher_ids = {name: class_id for class_id, name in enumerate(manifest.classes or ())}
    used: dict[str, set[int]] = {}
    for name, label in zip(names, labels, strict=True):
        used.setdefault(name.partition('/')[0], set()).add(label)
    for folder, ids in used.items():
        class_id = teacher_ids.get(normalize_accents(folder))
        if class_id is not None and class_id not in ids:
            return f'{folder!r} is class {class_id} to the teacher and {min(ids)} in the list'
    return None
