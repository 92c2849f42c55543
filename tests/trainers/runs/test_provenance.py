"""What a run records of its making, and what a config can pin."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.helpers import command, flip_byte, record, train, train_args
from trainers.system.assets import at_revision, digests
from trainers.system.redaction import redact, redact_command

COMMIT = "1799c00be3f1216ab55a5cae3562d654dbfd7d82"


def shell(line, **options):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True, **options).stdout.strip()


@pytest.mark.slow
def test_provenance_has_the_code_the_machine_and_the_inputs_and_no_secret():
    assert train("--run-dir=base") == 0
    Path("notes.py").write_text("rate = 1\n")
    Path(".env").write_text("A=1\n")
    shell("git init -q && git add notes.py .env && git -c user.name=t -c user.email=t@example.com commit -qm first")
    Path("notes.py").write_text("rate = 2\nlogin('hunter2-from-the-environment')\nAPI_KEY = 'hunter2'\n")
    Path(".env").write_text("A=hunter2\n")
    Path("mine.py").write_text("# not committed yet\n")
    environment = os.environ | {"TRAINBOOK_CONFIGS": "mine.py", "MY_TOKEN": "hunter2-from-the-environment"}
    flags = train_args(
        "--run-dir=run", "--weight-loader.params-path=./base", "--project-name=https://me:hunter2@example.com"
    )
    assert command(*flags, env=environment).returncode == 0

    text = Path("run/provenance.json").read_text()
    (launch,) = json.loads(text)["launches"]
    assert "hunter2" not in text
    assert launch["command"][1:-1] == flags[1:-1]
    assert launch["git"]["commit"] == shell("git rev-parse HEAD")
    assert "-rate = 1\n+rate = 2" in launch["git"]["diff"]
    assert "+# not committed yet" in launch["git"]["diff"]
    assert {"torch", "numpy", "trainbook"} <= launch["packages"].keys()
    assert ([device["name"] for device in launch["devices"]], len(launch["data"]["fingerprint"])) == (["CPU"], 32)
    listed = shell("find * -type f | LC_ALL=C sort | xargs sha256sum | sha256sum", cwd="base/2/params")
    assert launch["weights"]["sha256"] == listed.split()[0]


@pytest.mark.parametrize(
    "text",
    [
        "password: hunter2",
        '{"api_key": "a hunter2"}',
        'os.environ["WANDB_API_KEY"] = "hunter2"',
        'HF_TOKEN: str = "hunter2"',
        "curl -H 'Authorization: Bearer hunter2hunter2'",
        "https://host/file?X-Goog-Signature=hunter2&x=1",
        "upload --hf-token hunter2",
        "wandb.login(key='hunter2')",
        "use(hf_hunter2hunter2hunter2hunter2)",
        "-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_secrets_are_taken_out(text):
    assert "hunter2" not in redact(text)


def test_settings_that_only_sound_secret_stay():
    words = ["--model.max-token-len", "48", "--model.tokenizer=hf://a/b@v1/t.model", "--data.state-keys", "a"]
    assert redact_command([*words, "--api-key", "x"]) == [*words, "--api-key", "<redacted>"]


def test_weights_are_held_to_their_pins_before_the_run_starts(capsys):
    def check(*flags):
        return train("--weight-loader.params-path=./base/2/params", "--dry-run", *flags)

    assert train("--run-dir=base") == 0
    whole, single = digests.of_folder(Path("base/2/params")), digests.of_file(Path("base/2/params/_METADATA"))
    assert (
        check("--weight-loader.sha256", whole, single.upper(), f"_METADATA:{single}", f"params/_METADATA:{single}") == 0
    )
    assert check("--weight-loader.sha256=abc") == check(f"--weight-loader.sha256=../x:{single}") == 2
    assert check("--weight-loader.sha256", "0" * 64, f"_METADATA:{whole}", f"lost.bin:{whole}") == 2
    error = capsys.readouterr().err
    assert all(part in error for part in (f"has the SHA-256 {whole}", f"{single}, not {whole}", "lost.bin is missing"))

    shell("find . -type f ! -name SHA256SUMS | xargs sha256sum > SHA256SUMS && rm -r train_state", cwd="base/2")
    assert check() == 0
    flip_byte(Path("base/2/params/params.action_in_proj.bias/0"))
    assert check() == 2
    assert "params/params.action_in_proj.bias/0 has the SHA-256" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line",
    ["{digest}  ./meta/info.json\n", "\ufeff{digest} *meta\\info.json\r\n\r\n", "SHA256 (meta/info.json) = {digest}"],
)
def test_a_dataset_is_held_to_its_sums(line, capsys):
    info = record("data") / "meta/info.json"
    Path("data/SHA256SUMS").write_bytes(line.format(digest=hashlib.sha256(info.read_bytes()).hexdigest()).encode())
    assert train("--data.repo-id=./data", "--dry-run", entry="pi05_lerobot") == 0
    info.write_text(info.read_text() + " ")
    assert train("--data.repo-id=./data", entry="pi05_lerobot") == 2
    assert "SHA256SUMS does not hold: meta/info.json has" in capsys.readouterr().err


def test_a_download_is_held_to_the_pinned_commit(capsys):
    def check(revision):
        return train("--data.repo-id=./data", "--data.revision", revision, "--dry-run", entry="pi05_lerobot")

    receipt = record("data") / ".cache/huggingface/download/meta/info.json.metadata"
    assert check(COMMIT) == 0
    assert "does not record its revision" in capsys.readouterr().out
    receipt.parent.mkdir(parents=True)
    receipt.write_text(f"{COMMIT}\netag\n1.0\n")
    assert [check(COMMIT), check(COMMIT[:8]), check("abcdef12")] == [0, 0, 2]
    assert f"is at revision {COMMIT}, not abcdef12" in capsys.readouterr().err


def test_a_revision_goes_into_a_hub_source_only():
    assert at_revision("owner/name", "refs/pr/1") == "hf://owner/name@refs%2Fpr%2F1"
    assert at_revision("hf://owner/name/5/params", "v1") == "hf://owner/name@v1/5/params"
    assert at_revision("./owner/name", "v1") == "./owner/name"
