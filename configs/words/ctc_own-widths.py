# A small word reader on crops of varying width. Each batch is only as wide as its words need.
#
# data/words/labels.tsv has the columns `file` and `text`, and the crops are in data/words/images.
# data/words_val has the same layout.

custom_imports = dict(imports=['mmbatch.demo.word_crops', 'mmbatch.demo.word_reader'])

model = dict(
    type='mmbatch.WordReader',
    data_preprocessor=dict(type='ImgDataPreprocessor', mean=[127.5] * 3, std=[127.5] * 3),
)

words = dict(
    type='mmbatch.WordCrops',
    ann_file='labels.tsv',
    data_prefix=dict(img_path='images'),
    pipeline=[
        dict(type='mmbatch.LoadImage'),
        dict(type='mmbatch.ResizeToPlan', keep_ratio=True),
        dict(type='mmbatch.PackClsInputs', meta_keys=('img_path', 'text', 'valid_ratio')),
    ],
)

train_dataloader = dict(
    batch_size=32,
    num_workers=2,
    persistent_workers=True,
    dataset=dict(words, data_root='data/words'),
    sampler=dict(type='mmbatch.MultiSourceSampler'),
    # Batches of 32, 21 and 16 words.
    batch_sampler=dict(
        type='mmbatch.MultiScaleSampler',
        scales=[(320, 32), (320, 48), (320, 64)],
        fix_bs=False,
        group_by_aspect=True,
    ),
)
val_dataloader = dict(
    batch_size=32,
    num_workers=2,
    dataset=dict(words, data_root='data/words_val', test_mode=True),
    sampler=dict(type='DefaultSampler', shuffle=False),
    batch_sampler=dict(
        type='mmbatch.MultiScaleSampler',
        scales=[(320, 32)],
        is_training=False,
        group_by_aspect=True,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='mmbatch.WordAccuracy')
test_evaluator = val_evaluator

train_cfg = dict(by_epoch=True, max_epochs=40, val_interval=10)
val_cfg = dict()
test_cfg = dict()
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.003))
param_scheduler = dict(type='CosineAnnealingLR', by_epoch=False)
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=10, max_keep_ckpts=3))
