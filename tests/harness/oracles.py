"""A model that knows the labels and errs by the image, so that metrics are neither 0 nor 1."""

import zlib
from pathlib import Path

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData, PixelData


@MODELS.register_module()
class Oracle(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs, data_samples, mode):
        for sample in data_samples:
            name = '/'.join(Path(sample.img_path).parts[-2:])
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            if 'gt_label' in sample:
                sample.pred_score = (
                    torch.tensor(rng.random(6)) + 0.4 * torch.eye(6)[int(sample.gt_label)]
                )
            elif 'gt_sem_seg' in sample:
                right = torch.tensor(rng.random(sample.gt_sem_seg.shape) > rng.random())
                sample.pred_sem_seg = PixelData(data=sample.gt_sem_seg.data * right)
            elif 'keypoints' in (truth := sample.gt_instances):
                points = truth.keypoints + rng.normal(0, 3 * rng.random(), truth.keypoints.shape)
                scores = np.full(points.shape[:2], rng.uniform(0.3, 1))
                sample.pred_instances = InstanceData(keypoints=points, keypoint_scores=scores)
            else:
                boxes = truth.bboxes.tensor + torch.tensor(rng.normal(0, 2, 4)).float()
                scores = torch.tensor(rng.random(len(boxes)))
                sample.pred_instances = InstanceData(
                    bboxes=boxes, scores=scores, labels=truth.labels
                )
        return data_samples
