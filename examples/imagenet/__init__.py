"""Image classification: `train_imagenet.py` and its parts."""
