"""`python -m jaxevo` is the command `jaxevo`."""

from jaxevo.cli import main

if __name__ == "__main__":
    main()
