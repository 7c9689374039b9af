"""The `numvalue` command."""

from numvalue.cli import main

if __name__ == "__main__":
    main()
