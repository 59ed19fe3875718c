"""`python -m gluon_mp` is the `gluon-mp` command."""

from ._cli.main import main

if __name__ == "__main__":
    main()
