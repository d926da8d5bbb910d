"""A small CTC word reader that ignores padding, and its metric."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from mmbatch.registry import METRICS, MODELS

#: Class 0 is CTC's blank. Texts are read without letter case or other characters.
ALPHABET = '-0123456789abcdefghijklmnopqrstuvwxyz'
_STRIDES = [(2, 2), (2, 2), (2, 2), (1, 1)]
_ROWS = 4


def normalize_text(text: str) -> str:
    return ''.join(letter for letter in text.lower() if letter in ALPHABET[1:])


@MODELS.register_module()
class WordReader(BaseModel):
    """Convolutional word reader with a CTC loss (Graves et al. 2006), for images of any size."""

    def __init__(self, channels: int = 64, data_preprocessor: ConfigDict | None = None) -> None:
        super().__init__(data_preprocessor)
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels if number else 3, channels, 3, stride, 1, bias=False),
                nn.BatchNorm2d(channels),
                nn.ReLU(),
            )
            for number, stride in enumerate(_STRIDES)
        )
        self.head = nn.Sequential(
            nn.Linear(channels * _ROWS, 256), nn.ReLU(), nn.Linear(256, len(ALPHABET))
        )

    def forward(
        self, inputs: Tensor, data_samples: Sequence[BaseDataElement], mode: str = 'tensor'
    ) -> Tensor | dict[str, Tensor] | Sequence[BaseDataElement]:
        widths = [round(sample.valid_ratio * inputs.shape[-1]) for sample in data_samples]
        lengths, features = torch.tensor(widths), inputs
        for stage, (_, stride) in zip(self.stages, _STRIDES, strict=True):
            # With the padding at 0 in every stage, a word reads the same in a batch of any width.
            valid = torch.arange(features.shape[-1]) < lengths[:, None, None, None]
            features, lengths = stage(features * valid.to(features)), -(-lengths // stride)
        columns = F.adaptive_avg_pool2d(features, (_ROWS, features.shape[-1])).flatten(1, 2)
        scores = self.head(columns.permute(2, 0, 1)).float().log_softmax(2)
        if mode == 'loss':
            texts = [normalize_text(sample.text) for sample in data_samples]
            targets = torch.tensor([ALPHABET.index(c) for c in ''.join(texts)], dtype=torch.long)
            sizes = torch.tensor([len(text) for text in texts])
            return {'loss': F.ctc_loss(scores, targets, lengths, sizes, zero_infinity=True)}
        if mode == 'tensor':
            return scores
        best, paths = (values.T.tolist() for values in scores.max(2))
        for number, (sample, length) in enumerate(zip(data_samples, lengths.tolist(), strict=True)):
            sample.pred_text = ''.join(ALPHABET[c] for c, _ in groupby(paths[number][:length]) if c)
            sample.pred_score = math.exp(sum(best[number][:length]) / length)
        return data_samples


@METRICS.register_module()
class WordAccuracy(BaseMetric):
    """The percentage of words that are read exactly, and the mean confidence of a reading."""

    default_prefix = 'words'

    def process(
        self, data_batch: object, data_samples: Sequence[Mapping[str, str | float]]
    ) -> None:
        self.results += [
            (s['pred_text'] == normalize_text(str(s['text'])), s['pred_score'])
            for s in data_samples
        ]

    def compute_metrics(self, results: list[tuple[bool, float]]) -> dict[str, float]:
        right, confidence = (sum(column) / len(results) for column in zip(*results, strict=True))
        return {'accuracy': 100 * right, 'confidence': confidence, 'count': float(len(results))}
