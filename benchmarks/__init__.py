import os

os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'  # It would ask the network when it is imported.
