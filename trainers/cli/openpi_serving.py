"""Translates the command line of openpi's `serve_policy.py` into that of `trainbook serve`."""

from collections.abc import Sequence

from robots.errors import UserError

# The entry and the released checkpoint that `--env` stands for.
_DEFAULTS = {
    "ALOHA": ("pi05_aloha", "pi05_base"),
    "ALOHA_SIM": ("pi0_aloha_sim", "pi0_aloha_sim"),
    "DROID": ("pi05_droid", "pi05_droid"),
    "LIBERO": ("pi05_libero", "pi05_libero"),
}


def translate(args: Sequence[str]) -> list[str]:
    """The words with `policy:checkpoint`, `--policy.config`, `--policy.dir` and `--env` replaced by ours."""
    words, given, rest = iter(args), dict[str, str](), []
    for word in words:
        flag, equals, attached = word.partition("=")
        if flag in ("--policy.config", "--policy.dir", "--env"):
            given[flag] = attached if equals else next(words, "")
            if not given[flag]:
                raise UserError(f"{flag} needs a value.")
        elif word not in ("policy:checkpoint", "policy:default"):
            rest.append(word)
    config, folder = given.get("--policy.config"), given.get("--policy.dir")
    if "--env" in given and folder is None:
        if (default := _DEFAULTS.get(given["--env"].upper())) is None:
            raise UserError(f"--env must be one of {', '.join(_DEFAULTS)}, not {given['--env']!r}.")
        config, folder = config or default[0], f"gs://openpi-assets/checkpoints/{default[1]}"
    return [*filter(None, [folder, config and f"--config={config}"]), *rest]
