"""All that stands between a user's call and a kernel."""
