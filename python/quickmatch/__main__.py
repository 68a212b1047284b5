"""`python -m quickmatch script.py` runs an unchanged PyTorch program on the device."""

from quickmatch._auto.command import main

if __name__ == "__main__":
    main()
