"""The installer behind ./run, in a real environment that takes tiny wheels from a folder."""

import os
import runpy
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/install.py"
INSTALLER = runpy.run_path(str(SCRIPT))


@pytest.fixture(autouse=True)
def own_configuration(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "TRAINBOOK_INSTALLER"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


def wheel(name, version):
    info = f"{name}-{version}.dist-info"
    Path("wheels").mkdir(exist_ok=True)
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


@pytest.fixture
def install(monkeypatch):
    """Installs the package `sample` into a new environment, which sees this one's pip and uv."""
    venv.create("env")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path for path in sys.path if path.endswith("site-packages")))
    wheel("sample", "1")
    wheel("sample", "2")
    Path("cap.txt").write_text("sample<2")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(Path("wheels").absolute()))
    monkeypatch.setenv("PIP_CONSTRAINT", "cap.txt")
    monkeypatch.setenv("UV_OFFLINE", "1")

    def install(package="sample"):
        code = f"import runpy; runpy.run_path({str(SCRIPT)!r})['install']([[{package!r}]])"
        result = subprocess.run(["env/bin/python", "-c", code], capture_output=True, text=True)
        records = Path("env").glob("lib/*/site-packages/sample-*/INSTALLER")
        return result, {record.parent.stem: record.read_text().strip() for record in records}

    return install


@pytest.mark.slow
def test_uv_installs_from_pips_folder_and_under_pips_constraints(install):
    result, installed = install()
    assert (result.returncode, installed) == (0, {"sample-1": "uv"}), result.stderr


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("PIP_PREFER_BINARY", "1", "setting prefer-binary"),
        ("UV_LINK_MODE", "broken", "uv did not work"),
        ("TRAINBOOK_INSTALLER", "pip", "Installing collected packages"),
    ],
)
@pytest.mark.slow
def test_pip_installs_where_uv_does_not(install, monkeypatch, variable, value, said):
    monkeypatch.setenv(variable, value)
    result, installed = install()
    assert (result.returncode, installed) == (0, {"sample-1": "pip"}), result.stderr
    assert said in result.stdout


@pytest.mark.slow
def test_an_install_that_fails_both_ways_is_an_error(install):
    result, _ = install("sample==3")
    assert result.returncode == 1
    assert "The install failed" in result.stderr


def test_uv_gets_the_mirror_that_pip_would_use_and_no_password_in_its_flags(monkeypatch):
    Path("pip.conf").write_text(
        "[global]\nindex-url = http://127.0.0.1/global\ncert = global.pem\nquiet = 1\n"
        "extra-index-url =\n  http://127.0.0.1/a\n  http://127.0.0.1/b\n"
        "[install]\nindex-url = http://me:secret@127.0.0.1/install\n[download]\nindex-url = http://127.0.0.1/other\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", "pip.conf")
    monkeypatch.setenv("PIP_CERT", "variable.pem")
    settings = INSTALLER["pip_settings"]()
    flags, variables = INSTALLER["uv_options"](
        {name: settings[name] for name in ("index-url", "extra-index-url", "cert")}
    )
    assert variables == {
        "UV_DEFAULT_INDEX": "http://me:secret@127.0.0.1/install",
        "UV_EXTRA_INDEX_URL": "http://127.0.0.1/a http://127.0.0.1/b",
        "SSL_CERT_FILE": "variable.pem",
    }
    assert "secret" not in " ".join(flags)
