"""A channels-last BatchNorm for GPUs, as an extension operator that calls cuDNN."""
