"""Stops a pose model from learning that unannotated keypoints are invisible."""

from dataclasses import dataclass

from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.registry import TRANSFORMS


@TRANSFORMS.register_module()
@dataclass(eq=False)
class KeepVisibilityWeights:
    """Passes ``KeypointConverter``'s weights on to the visibility loss of YOLOX-Pose and RTMO.

    Those heads read ``keypoints_visible_weights``, but their codec doesn't list it among the fields
    to pack. A keypoint that a source doesn't annotate, such as the nose in CrowdPose, would then be
    learnt as hidden. Put this transform between ``GenerateTarget`` and ``PackPoseInputs``.

    Example:
        >>> from mmbatch import KeepVisibilityWeights
        >>> results = KeepVisibilityWeights()(dict(label_mapping_table=dict(bbox='bboxes')))
        >>> list(results['label_mapping_table'])
        ['bbox', 'keypoints_visible_weights']
    """

    def __call__(self, results: Results) -> Results:
        if 'label_mapping_table' not in results:
            raise InputError(
                'KeepVisibilityWeights found no fields to pack. Put it between GenerateTarget and '
                'PackPoseInputs, in a YOLOX-Pose or RTMO pipeline.'
            )
        field = 'keypoints_visible_weights'
        results['label_mapping_table'] = {**results['label_mapping_table'], field: field}
        return results
