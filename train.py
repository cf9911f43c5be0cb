"""The same as `lpld train`. See --help."""

from lpld.commands.cli import run

if __name__ == "__main__":
    run("train")
