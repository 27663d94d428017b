"""A group of commands: its help, its refusal of an option that is given twice, and completion in a shell."""

from typing import Any

import click


class Group(click.Group):
    """Refuses an option that takes one value and is given two. click would use the last, and say nothing."""

    def __init__(self, *arguments: Any, jobs: dict[str, list[str]] | None = None, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.jobs = jobs

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not isinstance(command, click.Group) and not ctx.resilient_parsing:
            for flag, values in _single_values(command, rest).items():
                if len(set(values)) > 1:
                    message = f"{flag} takes one value, and is given {' and '.join(dict.fromkeys(values))}"
                    raise click.UsageError(message, click.Context(command, ctx, name))
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Under the titles in `jobs`, each with the whole first sentence of its help."""
        shown = {name: each for name, each in self.commands.items() if not each.hidden}
        for title, names in (self.jobs or {"Commands": list(shown)}).items():
            with formatter.section(title):
                width = max(map(len, shown))
                formatter.write_dl([(name.ljust(width), shown[name].get_short_help_str(1000)) for name in names])


def _single_values(command: click.Command, arguments: list[str]) -> dict[str, tuple[str, ...]]:
    """All that is given for each option of `command` that takes one value."""
    own = {f"option{i}": each for i, each in enumerate(command.params) if isinstance(each, click.Option)}
    lenient: list[click.Parameter] = [
        click.Option([*each.opts, key], is_flag=each.is_flag, multiple=not each.is_flag) for key, each in own.items()
    ]
    parsed = click.Command(None, params=lenient).make_context(None, list(arguments), resilient_parsing=True).params
    return {each.opts[-1]: parsed[key] or () for key, each in own.items() if not (each.multiple or each.is_flag)}


def _predictor_names(context: click.Context, _: click.Parameter, typed: str) -> list[Any]:
    """For completion: the stored predictors that fit, or else files."""
    from click.shell_completion import CompletionItem

    from edgemeter.predictor.catalogue import stored_paths

    return [path.stem for path in stored_paths() if path.stem.startswith(typed)] or [CompletionItem(typed, "file")]


def complete_files(group: click.Group) -> None:
    """Have the shell offer files for every argument and option that names one."""
    for command in group.commands.values():
        if isinstance(command, click.Group):
            complete_files(command)
        for each in command.params:
            if isinstance(each, click.Argument) or each.metavar in ("FILE", "DIR", "PATH", "PREFIX", "FILE.py"):
                each.type = click.Path(readable=False)  # it checks nothing, so the errors stay ours
            elif each.metavar == "NAME|FILE":
                each._custom_shell_complete = _predictor_names
