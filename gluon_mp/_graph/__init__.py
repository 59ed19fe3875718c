"""The graph type and its passes. Each pass takes a graph and returns a new one."""
