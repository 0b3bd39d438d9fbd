"""The `spanwatch-agent` command."""

import sys

USAGE = """\
usage: spanwatch-agent claude-code

The hook that lets spanwatch watch, steer and stop Claude Code. It reads one event on standard input.
It takes SPANWATCH_URL and SPANWATCH_TOKEN from the environment. See docs/guides/connect/claude-code.md."""


def main() -> None:
    # Not argparse: it exits with 2 on a mistake, and Claude Code takes a hook's 2 as an order to block.
    match sys.argv[1:]:
        case ["claude-code"]:
            from spanwatch.agent.claude_code.command import run

            run()
        case [*_, "-h" | "--help"]:
            print(USAGE)
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main()
