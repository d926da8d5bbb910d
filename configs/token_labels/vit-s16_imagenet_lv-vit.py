# LV-ViT's own use of label maps, which suits the published ones from its very strong teacher.

_base_ = 'vit-s16_imagenet.py'

model = dict(class_target='teacher', temperature=1, token_vote=0.5)
