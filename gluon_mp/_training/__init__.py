"""The Trainer, its loss scalers and its checkpoints."""
