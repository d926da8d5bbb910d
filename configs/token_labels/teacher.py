# Step 1 of 3 for your own classes: fine-tune a teacher on <DATA_ROOT>/train/<class>/.
#
#   export DATA_ROOT=data/images NUM_CLASSES=10
#   mmbatch train mmbatch::token_labels/teacher.py
#   mmbatch label $DATA_ROOT/train $DATA_ROOT/label_maps --teacher work_dirs/teacher/epoch_30.pth
#   mmbatch train mmbatch::token_labels/student.py

_base_ = '../_base_/image_folder.py'
