"""The operator table and the opt levels: data and decisions, with no MXNet hooks."""
