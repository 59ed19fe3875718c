"""Image classification: `train_imagenet.py` is `gluon-mp classify`."""
