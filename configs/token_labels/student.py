# Step 3 of 3 for your own classes: train a ViT on the maps in <DATA_ROOT>/label_maps.
# teacher.py has the commands.

_base_ = '../_base_/image_folder.py'

model = dict(
    backbone='deit_small_patch16_224.fb_in1k',
    token_head=True,
    timm_args=dict(drop_path_rate=0.1),
    # ground_truth applies only with class_target='teacher', as when such a checkpoint is resumed.
    loss=dict(dense_weight=0.5, ground_truth=True),
)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='mmbatch.LoadLabelMap', root=f'{_base_.data_root}/label_maps'),
            *_base_.train_pipeline,
        ]
    )
)
optim_wrapper = dict(optimizer=dict(lr=1e-4), clip_grad=dict(max_norm=5))
