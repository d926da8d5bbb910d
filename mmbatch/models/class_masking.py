"""Keeps the classes that an image's source doesn't label out of a detector's loss.

Forward hooks take those classes out of the head's logits, so the host's own losses run as they
are. The hooks add no parameter or buffer, and act only while the model computes its loss.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mmbatch.datasets.unlabelled import ANNOTATES_ALL, UNLABELLED_CLASSES, refuse_mixing
from mmbatch.errors import InputError
from mmbatch.hosts.mmdet import MASKED_HEADS
from mmbatch.ops.class_masks import mask_objectness, mask_sigmoid, mask_softmax, unmask_objects
from mmbatch.ops.devices import move
from mmbatch.ops.no_compile import uncompiled

#: Takes logits, a mask that broadcasts to them, and the axis of the classes.
Rule = Callable[[Tensor, Tensor, int], Tensor]


class ClassMasking:
    """The hooks for one detector. The constructor refuses a model that is not supported."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks: list[tuple[nn.Module, Callable[..., Any]]] = []
        self._sigmoid_losses: list[nn.Module] = []
        self._handles: list[RemovableHandle] = []
        self._class_count, self._has_masked = 0, False
        #: (images, classes), while a loss is computed. True marks a class that is masked.
        self._mask: Tensor | None = None
        #: The image of each of the RoIs whose features were extracted last.
        self._roi_images: Tensor | None = None
        # A region proposal network has no classes, and is left alone.
        heads = [m for name, m in model.named_children() if 'head' in name and name != 'rpn_head']
        for head in heads or [model]:
            self._plan_hooks(head)
        augments = getattr(getattr(model, 'data_preprocessor', None), 'batch_augments', None)
        refuse_mixing(augments if isinstance(augments, (nn.ModuleList, list)) else ())

    @contextmanager
    def step(self) -> Iterator[None]:
        """Wrap a training step. The first one registers the hooks."""
        if not self._handles:
            self._handles = [
                self._model.register_forward_pre_hook(self._begin, with_kwargs=True),
                self._model.register_forward_hook(self._end),
                *(module.register_forward_hook(hook) for module, hook in self._hooks),
                *(loss.register_forward_pre_hook(self._on_loss) for loss in self._sigmoid_losses),
            ]
        self._has_masked = False
        yield
        if not self._has_masked:
            raise InputError(
                f'The sources label different classes, but {type(self._model).__name__} computed '
                "its loss without calling forward(inputs, data_samples, mode='loss'), so mmbatch "
                f"couldn't mask the unlabelled ones. {ANNOTATES_ALL}"
            )

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _plan_hooks(self, head: Any) -> None:
        kind = _kind_of(head)
        if kind == 'rois':
            for sampler in _as_list(head.bbox_sampler):
                if hasattr(sampler, 'context'):  # It runs the head on one image at a time.
                    raise _unsupported(f'{type(head).__name__} with {type(sampler).__name__}')
            self._hooks += [(one, self._note_rois) for one in _as_list(head.bbox_roi_extractor)]
            for stage in _as_list(head.bbox_head):
                if _kind_of(stage) != 'rows':
                    raise _unsupported(type(stage).__name__)
                self._plan_hooks(stage)
            return
        if kind is None:
            raise _unsupported(type(head).__name__)
        self._class_count, rule = head.num_classes, _rule_of(head)
        masks = {
            'maps': self._mask_maps,
            'objectness': self._mask_objectness,
            'queries': self._mask_queries,
            'encoder': self._mask_queries,
            'rows': self._mask_rows,
        }
        self._hooks.append((head, partial(self._on_output, masks[kind], rule)))
        if rule is mask_sigmoid:
            self._sigmoid_losses.append(head.loss_cls)
        if kind == 'encoder':  # The detector calls the last branch itself, on the encoder's output.
            hook = partial(self._on_output, self._mask_encoder, rule)
            self._hooks.append((head.cls_branches[-1], hook))

    @uncompiled
    def _begin(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(('inputs', 'data_samples', 'mode'), args, strict=False)) | kwargs
        self._mask = None
        if given.get('mode') == 'loss':
            mask = np.zeros((len(given['data_samples']), self._class_count), bool)
            for row, sample in zip(mask, given['data_samples'], strict=True):
                row[sample.get(UNLABELLED_CLASSES, [])] = True
            self._mask = move(torch.from_numpy(mask), given['inputs'].device)
            self._has_masked = True

    def _end(self, *_: object) -> None:
        self._mask = self._roi_images = None

    def _note_rois(self, extractor: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if self._mask is not None:
            self._roi_images = args[1][:, 0].long()

    def _on_output(
        self, masks: Callable[..., Any], rule: Rule, head: nn.Module, args: object, output: Any
    ) -> Any:
        return output if self._mask is None else masks(output, self._mask, rule)

    def _on_loss(self, loss: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        logits, target, *rest = args
        labels = target[0] if isinstance(target, tuple) else target  # With a quality score.
        if self._mask is None or labels.ndim != 1:
            return None
        return unmask_objects(logits, labels), target, *rest

    @staticmethod
    def _mask_maps(output: tuple[Any, ...], mask: Tensor, rule: Rule) -> tuple[Any, ...]:
        """Each level's logits are (images, anchors * classes, height, width)."""
        channels, mask = mask.shape[1] + (rule is mask_softmax), mask[:, None, :, None, None]
        levels = [rule(x.unflatten(1, (-1, channels)), mask, 2).flatten(1, 2) for x in output[0]]
        return levels, *output[1:]

    @staticmethod
    def _mask_objectness(output: tuple[Any, ...], mask: Tensor, rule: Rule) -> tuple[Any, ...]:
        """The class logits stay as they are, because only labelled objects have a class loss."""
        levels = zip(output[2], output[0], strict=True)
        objectness = [mask_objectness(*level, mask[:, :, None, None], 1) for level in levels]
        return *output[:2], objectness

    @staticmethod
    def _mask_queries(output: tuple[Any, ...], mask: Tensor, rule: Rule) -> tuple[Any, ...]:
        """The logits are (layers, images, queries, classes)."""
        return rule(output[0], mask[None, :, None], -1), *output[1:]

    @staticmethod
    def _mask_encoder(output: Tensor, mask: Tensor, rule: Rule) -> Tensor:
        return rule(output, mask[:, None], -1)

    def _mask_rows(self, output: tuple[Any, ...], mask: Tensor, rule: Rule) -> tuple[Any, ...]:
        """The logits are (RoIs, classes)."""
        return rule(output[0], mask[self._roi_images], 1), *output[1:]


def _kind_of(head: nn.Module) -> str | None:
    """Look up the head's exact class. A subclass may return something else, as TOODHead does."""
    if not type(head).__module__.startswith('mmdet.'):
        return None
    name = type(head).__name__
    return next((kind for kind, names in MASKED_HEADS.items() if name in names.split()), None)


def _rule_of(head: Any) -> Rule:
    """Tell by the head's channels and its loss whether it has a sigmoid or a softmax."""
    loss = getattr(head, 'loss_cls', None)  # SSDHead has none, and calls cross_entropy itself.
    if getattr(head, 'cls_out_channels', None) == head.num_classes:
        if not getattr(loss, 'activated', False):
            return mask_sigmoid
    elif loss is None or (type(loss).__name__ == 'CrossEntropyLoss' and not loss.use_sigmoid):
        return mask_softmax
    raise _unsupported(f'{type(head).__name__} with this {type(loss).__name__}')


def _as_list(stages: Any) -> list[Any]:
    return list(stages) if isinstance(stages, (list, nn.ModuleList)) else [stages]


def _unsupported(name: str) -> InputError:
    return InputError(
        "The sources label different classes, and mmbatch can't keep the unlabelled ones out of "
        f'the loss of {name}. Use a detector that docs/unlabelled-classes.md lists, such as '
        f'RTMDet, YOLOX, Faster R-CNN or DINO. {ANNOTATES_ALL}'
    )
