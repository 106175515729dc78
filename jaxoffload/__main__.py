"""`python -m jaxoffload doctor`, `finetune`, `export`, `evaluate` and `plan`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxoffload import doctor
from jaxoffload.finetune import settings, synonyms

PROGRAM = "python -m jaxoffload"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=PROGRAM)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str | None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("doctor", doctor.__doc__).add_argument(
        "--state-dir", type=Path, help="also measure this disk, and test on it"
    )
    settings.add_flags(command("finetune", "Fine-tunes a language model on a file of examples."))
    export = command("export", "Writes the model of a run's newest checkpoint, finished or not.")
    settings.add_export_flags(export)
    settings.evaluation_flags(command("evaluate", "Gives a model's loss on a file of examples."))
    plan = command("plan", "Says whether a fine-tune fits a machine, from config.json alone.")
    settings.add_flags(plan, is_plan=True)
    flags, unknown = parser.parse_known_args(arguments)
    own = commands.choices[flags.command]
    for flag in (x for x in unknown if x.startswith("--")):
        own.error(
            f"unknown flag {flag}. {synonyms.explain(flag, [x.dest for x in own._actions], True)}"
        )
    if unknown:
        own.error(f"unrecognized arguments: {' '.join(unknown)}")
    return flags


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    flags = vars(parse(arguments))
    if (command := flags.pop("command")) == "doctor":
        return 0 if doctor.examine(flags["state_dir"]) else 1
    try:
        from jaxoffload.finetune import commands
    except ImportError as error:
        print(f'{PROGRAM} {command} needs the "llm" extra: {error}', file=sys.stderr)
        return 1
    try:
        chosen = None if command == "export" else settings.resolve(flags, command == "plan")
    except ValueError as error:
        print(f"{PROGRAM} {command}: error: {error}", file=sys.stderr)
        return 2  # As for a flag that the parser refuses.
    try:
        status: int = getattr(commands, command)(chosen) if chosen else commands.export(**flags)
        return status
    except commands.EXPECTED as error:
        print(f"{PROGRAM} {command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    # Where PyTorch is installed, `transformers` would spend seconds importing it, for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    sys.exit(main())
