"""Installs trainbook and its pinned dependencies into the environment of the Python that runs this file.

    .venv/bin/python scripts/install.py all,dev

`./run` calls it. It uses uv, which is faster than pip. uv does not read pip's configuration, so this file passes that
on, and lets pip do the install if a setting cannot be passed on or if uv fails.
"""

import ast
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).absolute().parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

# These settings of pip reach uv as variables, since a command line would show the passwords in their URLs.
_VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "index-url": "UV_DEFAULT_INDEX",
    "retries": "UV_HTTP_RETRIES",
    "timeout": "UV_HTTP_TIMEOUT",
}
_LISTS = {"constraint": "--constraints", "find-links": "--find-links", "trusted-host": "--allow-insecure-host"}
_SWITCHES = {"no-cache-dir": "--no-cache", "no-index": "--no-index"}
_IGNORED = {
    *("config-file", "disable-pip-version-check", "no-input", "no-python-version-warning", "no-warn-script-location"),
    *("progress-bar", "quiet", "require-virtualenv", "root-user-action", "verbose"),
}
_REPORT_SECONDS = 15


def pip_settings() -> dict[str, str]:
    """Return the settings that `pip install` takes from pip's configuration files and `PIP_*` variables."""
    plain_output = os.environ | {"PIP_QUIET": "0", "PIP_VERBOSE": "0"}
    listing = subprocess.check_output([*PIP, "config", "list"], env=plain_output, text=True)
    pairs = [line.split("=", 1) for line in listing.splitlines()]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # a later one overrides an earlier one
        for key, value in pairs
        if key.startswith(section) and value != "''"
    }


def uv_options(settings: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Translate pip's settings into uv's flags and variables. Raises `LookupError` for a setting that has none."""
    flags = ["--no-config", "--index-strategy=unsafe-best-match"]  # like pip, take the best version from any index
    variables = {}
    for name, value in settings.items():
        if name in _VARIABLES:
            variables[_VARIABLES[name]] = value.strip().replace("\n", " ")
        elif name in _LISTS:
            flags += [f"{_LISTS[name]}={item}" for item in value.split()]
        elif name in _SWITCHES:
            flags += [_SWITCHES[name]] * _is_on(value)
        elif name == "cache-dir":
            variables["UV_CACHE_DIR"] = str(Path(value).expanduser() / "uv")
        elif name not in {*_IGNORED, "compile"}:
            raise LookupError(f"pip's setting {name} cannot be passed on to uv")
    # Python compiles each module on its first import, unless it may not keep the result.
    flags += ["--compile-bytecode"] * _is_on(settings.get("compile", str(sys.dont_write_bytecode)))
    return flags, variables


def install_with_uv(installs: list[list[str]]) -> None:
    flags, variables = uv_options(pip_settings())
    pins = ROOT / "constraints.txt"
    subprocess.run([*PIP, "install", "--quiet", "--constraint", pins, "uv"], check=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, *flags]
    for arguments in installs:  # the pins go as a URL, because uv splits that flag's value at spaces
        subprocess.run([*uv, "--constraints", pins.as_uri(), *arguments], env=os.environ | variables, check=True)


def install_with_pip(installs: list[list[str]]) -> None:
    """Install with pip, and report the time regularly, because pip is silent for minutes while it unpacks."""
    start = time.monotonic()
    for arguments in installs:
        with subprocess.Popen([*PIP, "install", "--constraint", ROOT / "constraints.txt", *arguments]) as pip:
            while pip.returncode is None:
                try:
                    pip.wait(_REPORT_SECONDS)
                except subprocess.TimeoutExpired:
                    print(f"Still installing, after {time.monotonic() - start:.0f} s.", flush=True)
        if pip.returncode:
            sys.exit("The install failed for the reason that pip gives above. Correct that, and run the command again.")


def install(installs: list[list[str]]) -> None:
    """Run each list of arguments as one `pip install`, under the pins."""
    if os.environ.get("TRAINBOOK_INSTALLER") != "pip":
        try:
            return install_with_uv(installs)
        except LookupError as error:
            print(f"Installing with pip, because {error}.", flush=True)
        except subprocess.CalledProcessError:
            print("Installing with pip, because uv did not work.", flush=True)
    return install_with_pip(installs)


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "on", "t", "true", "y", "yes")


if __name__ == "__main__":
    # The tests drive the server with openpi-client. It works with today's NumPy, but asks for an old one.
    install([["--editable", f"{ROOT}[{sys.argv[1]}]"], ["--no-deps", "openpi-client==0.1.2"]])
