# COCO, CrowdPose and AI Challenger, in mmpose's usual layout under data/, on COCO's skeleton.
#
# Every source goes through KeypointConverter, COCO too: it changes the shape of the visibility
# array, and Mosaic can join only arrays of one shape. Mappings are (source's index, COCO's).

pose_sources = [
    dict(
        type='mmbatch.named_source',
        dataset_type='CocoDataset',
        source_name='coco',
        data_root='data/coco/',
        data_mode='bottomup',
        ann_file='annotations/person_keypoints_train2017.json',
        data_prefix=dict(img='train2017/'),
        pipeline=[
            dict(type='KeypointConverter', num_keypoints=17, mapping=[(i, i) for i in range(17)])
        ],
    ),
    dict(
        type='mmbatch.named_source',
        dataset_type='CrowdPoseDataset',
        source_name='crowdpose',
        data_root='data/crowdpose/',
        data_mode='bottomup',
        ann_file='annotations/mmpose_crowdpose_trainval.json',
        data_prefix=dict(img='images/'),
        # Shoulders to ankles, in COCO's order. COCO has no head top or neck.
        pipeline=[
            dict(
                type='KeypointConverter', num_keypoints=17, mapping=[(i, i + 5) for i in range(12)]
            )
        ],
    ),
    dict(
        type='mmbatch.named_source',
        dataset_type='AicDataset',
        source_name='aic',
        data_root='data/aic/',
        data_mode='bottomup',
        ann_file='annotations/aic_train.json',
        data_prefix=dict(
            img='ai_challenger_keypoint_train_20170902/keypoint_train_images_20170902/'
        ),
        # Right arm, left arm, right leg, left leg, each from the body outwards.
        pipeline=[
            dict(
                type='KeypointConverter',
                num_keypoints=17,
                mapping=list(enumerate([6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15])),
            )
        ],
    ),
]
