"""The `ckptconv` program."""

import gc


def main() -> None:
    gc.set_threshold(200_000)  # importing and parsing make many objects, and hardly any cycles
    from ckptconv.cli import main as command_line

    command_line.main()


if __name__ == "__main__":
    main()
