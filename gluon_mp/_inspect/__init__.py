"""explain, diagnose and verify: what a model does under mixed precision."""
