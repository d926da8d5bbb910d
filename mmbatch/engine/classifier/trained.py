"""A checkpoint's classifier, with the steps by which it was evaluated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from mmbatch.context import Scale
from mmbatch.engine.launch.nodes import nested_dicts
from mmbatch.engine.teacher import host_scope, is_safe_to_build, trained_teacher
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.models.token_label_classifier import TokenLabelClassifier
from mmbatch.storage.images import check_scale

Settings = Mapping[str, object]


@dataclass(frozen=True)
class Trained:
    """A model in eval mode.

    Attributes:
        settings: The model's config.
        classes: Their names or, if the checkpoint has none, their ids.
        steps: The test pipeline's, from an ``img_path`` to the model's inputs.
        scale: The first that the config's pipelines name, or else the backbone's.
        planned_scale: What the test loader's ``MultiScaleSampler`` gives, if it has one.
        notes: What had to be assumed.
    """

    model: TokenLabelClassifier
    settings: Settings
    classes: list[str]
    steps: list[Callable[[Results], Results]]
    scale: Scale
    planned_scale: Scale | None
    notes: list[str]

    @classmethod
    def read(cls, path: str, config: Settings | None = None) -> 'Trained':
        """Built by ``config``, or else by the plain values of the checkpoint's own."""
        teacher, notes = trained_teacher(path, config), []
        model, classes = teacher.model, teacher.classes or []
        if len(classes) != model.num_classes:
            classes = list(map(str, range(model.num_classes)))
            notes.append(f"{path} doesn't name the model's {len(classes):,} classes. Ids are used.")
        loader = teacher.config.get('test_dataloader') or teacher.config.get('val_dataloader')
        steps = _first(loader, 'pipeline')
        if not steps:
            crop = {'type': 'mmbatch.CenterCrop', 'scale': teacher.scale}
            steps = [{'type': 'mmbatch.LoadImage'}, crop, {'type': 'mmbatch.PackClsInputs'}]
            notes.append(
                'The config has no test or validation pipeline, so images get a centre crop of '
                f'{teacher.scale[0]} × {teacher.scale[1]}. For another, give --config.'
            )
        if config is None and not is_safe_to_build(steps):
            raise InputError(
                f"The test pipeline in {path} names code to import, which isn't done for a "
                'checkpoint. Give the config that it was trained with as --config.'
            )
        steps = [step for step in steps if 'LoadLabelMap' not in str(_type_of(step))]
        with DefaultScope.overwrite_default_scope(host_scope(teacher.config)):
            built = Compose(steps).transforms
        scales = _first(loader, 'scales')
        scale = check_scale('A scale', scales[0]) if scales else None
        return cls(model, teacher.config['model'], classes, built, teacher.scale, scale, notes)


def _first(config: object, key: str) -> list[object]:
    """The first list under ``key`` that has something in it, at any depth."""
    values = (part.get(key) for _, part in nested_dicts(config, ''))
    return next((list(value) for value in values if value and isinstance(value, (list, tuple))), [])


def _type_of(step: object) -> object:
    return step.get('type') if isinstance(step, Mapping) else type(step)
