"""python -m experiments.run --config configs/FILE.py:PRESET --workdir DIR [--config.FIELD=VALUE]"""

import sys
from pathlib import Path

from specjax import InputError
from specjax.extras import require


def main(argv: list[str]) -> None:
    config_flags = require("ml_collections.config_flags", "experiments")
    from absl import flags

    values = flags.FlagValues()
    config_flags.DEFINE_config_file(
        "config", help_string="FILE.py:PRESET", flag_values=values, sys_argv=argv
    )
    flags.DEFINE_string("workdir", None, "Where results go.", flag_values=values)
    if len(argv) == 1 or {"-h", "--help"} & set(argv):
        print(f"Usage: {__doc__}")
        return
    try:
        _, *extra = values(argv)
        config = values.config
        config.studies  # noqa: B018 (A config file that did not load fails at its first use.)
    except (
        flags.Error,
        AttributeError,
        KeyError,
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        raise InputError(f"bad config or flag: {error}") from error
    if extra or not values.workdir:
        raise InputError(f"usage: {__doc__}")

    from experiments import runner, tables

    print(tables.markdown(runner.run(config, Path(values.workdir).expanduser())), end="")


if __name__ == "__main__":
    try:
        main(sys.argv)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
