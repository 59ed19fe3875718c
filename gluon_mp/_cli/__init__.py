"""The `gluon-mp` command: one module with a `main(argv)` for each subcommand."""
