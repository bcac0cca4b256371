"""What a release offers to programs. It runs under each release's code and under today's."""

import contextlib
import importlib
import inspect
import io
import re

from fullcount.cli import main

PACKAGES = ("fullcount", "fullcount.components", "fullcount.sharding")
# Public, and in no `__all__`.
OTHER_NAMES = ("fullcount.cli.run_script", "fullcount.read_options.ReadOptions")


def signatures():
    """Each public name, and each of a class's own public members, with its parameters."""
    names = [f"{p}.{name}" for p in PACKAGES for name in importlib.import_module(p).__all__]
    found = {}
    for name in [*names, *OTHER_NAMES]:
        home, _, attribute = name.rpartition(".")
        value = getattr(importlib.import_module(home), attribute)
        if not inspect.isclass(value):
            found[name] = _parameters(value)
            continue
        for key, member in vars(value).items():
            if key in ("__init__", "__call__") or key[0].islower():
                found[f"{name}.{key}"] = _parameters(member)
        found[name] = []
    return found


def _parameters(value):
    parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
    return [[p.name, p.kind.name, repr(p.default)] for p in parameters]


def flags():
    """Each command's flags, as its help lists them."""
    commands = re.findall(r"^    (\w+) ", printed("--help"), re.MULTILINE)
    return {
        command: sorted(set(re.findall(r"(?<![\w=-])--[a-z][\w-]*", printed(command, "--help"))))
        for command in commands
    }


def printed(*arguments):
    """The standard output of a command that succeeds."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    assert status == 0, arguments
    return out.getvalue()


def config_keys():
    """Every dotted key of a config. The table that lists them has moved between releases."""

    def dotted(fields, prefix=""):
        for key, kind in fields.items():
            yield from dotted(kind, f"{prefix}{key}.") if type(kind) is dict else [prefix + key]

    for home in ("pipeline.config_file", "config.loading", "orchestration.config"):
        with contextlib.suppress(ModuleNotFoundError):
            return list(dotted(importlib.import_module(f"fullcount.{home}")._FIELDS))
