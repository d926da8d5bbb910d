"""Keeps a keypoint that a source doesn't annotate from being taught as invisible."""

from mmbatch.errors import InputError
from mmbatch.hosts.mmengine.structures import Results
from mmbatch.registry import TRANSFORMS


@TRANSFORMS.register_module()
class KeepVisibilityWeights:
    """Hands ``KeypointConverter``'s weights to YOLOX-Pose's and RTMO's visibility loss.

    Those heads read ``keypoints_visible_weights``, but their codec leaves it out of the fields to
    pack. Every face in CrowdPose would then count as hidden. It goes after ``GenerateTarget``.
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
