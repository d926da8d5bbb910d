"""Adds test-time augmentation, or a file of the predictions, to a Runner that will test."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from mmengine.runner import Runner

from mmbatch.engine.launch.config import nested_dicts
from mmbatch.engine.launch.script_options import scripts_of
from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.runner import unwrapped_model


class DumpPredictions(Hook):
    """Hook that pickles the predictions with the host's metric for that.

    The metric is not added to the evaluator, which may give it only one source's samples.
    """

    priority = 'HIGH'  # A hook that draws the predictions may change them.

    def __init__(self, cfg: Config, path: str) -> None:
        self._metric = {'type': scripts_of(cfg).dump_metric, 'out_file_path': path}

    def before_test(self, runner: Runner) -> None:
        self._evaluator = Evaluator(self._metric)

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._evaluator.process(outputs, data_batch)

    def after_test_epoch(self, runner: Runner, metrics: object = None) -> None:
        self._evaluator.evaluate(len(runner.test_dataloader.dataset))


class TTAHook(Hook):
    """Hook that wraps the model in the config's ``tta_model``, once its weights are checked."""

    priority = 'LOWEST'

    def __init__(self, cfg: Config) -> None:
        scripts = scripts_of(cfg)
        self._model = ConfigDict(cfg.get('tta_model') or scripts.tta_model)
        self._pipeline, self._packing = cfg.get('tta_pipeline'), scripts.tta_packing
        if not self._model or not (self._pipeline or scripts.tta_model):
            raise InputError(
                "--tta needs tta_model and tta_pipeline in this config. mmpose's models flip "
                'their input with model.test_cfg.flip_test=True instead.'
            )

    def augment(self, dataset: dict[str, Any]) -> dict[str, Any]:
        """Return a dataset's config with ``tta_pipeline``, or else with its own and a flip."""
        dataset = copy.deepcopy(dataset)
        for where, node in list(nested_dicts(dataset, '')):
            if re.fullmatch(r'(\.dataset|\.datasets\.\d+)*', where) and node.get('pipeline'):
                part: Any = node
                part['pipeline'] = self._pipeline or self._with_flip(part['pipeline'])
        return dataset

    def _with_flip(self, pipeline: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        flips = [{'type': 'RandomFlip', 'prob': prob} for prob in (1.0, 0.0)]
        packing = [{**pipeline[-1], **self._packing}]
        return [*pipeline[:-1], {'type': 'TestTimeAug', 'transforms': [flips, packing]}]

    def before_test(self, runner: Runner) -> None:
        # MMEngine's PrepareTTAHook keeps DistributedDataParallel, which mmseg can't look through.
        model = unwrapped_model(runner)
        if preprocessor := self._model.get('data_preprocessor'):
            device = model.data_preprocessor.device
            model.data_preprocessor = MODELS.build(preprocessor).to(device)
        runner.model = MODELS.build({**self._model, 'module': model})
