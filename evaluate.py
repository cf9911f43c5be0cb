"""The same as `lpld evaluate`. See --help."""

from lpld.cli.main import run_command

if __name__ == "__main__":
    run_command("evaluate")
