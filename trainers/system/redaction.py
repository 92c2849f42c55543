"""Takes secrets out of text that is stored with a run. It errs on the side of hiding too much."""

import itertools
import os
import re
from collections.abc import Sequence

HIDDEN = "<redacted>"
SECRET_FILES = (".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", "*.pem", "*.key", "*secret*", "*credential*")

_NAME = r"(?:(?:api|access|secret|private|wandb)[-_]?key|secret|token|passw(?:or)?d|passphrase|credentials?|signature)"
_ENDS_IN_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_PATTERNS = [  # each keeps its first group
    re.compile(pattern)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----)(?s:.*?)(?=-----END|\Z)",
        r"(://)[^/\s]{1,500}(?=@)",
        r"(?i)(\bbearer\s+)[\w.~+/=-]{8,}",
        rf"""(?i)({_NAME}["']?\]?(?:: \w+ (?==))?[ \t]*[:=][ \t]*)(?:"[^"\n]*"|'[^'\n]*'|[^\s&,)}}]+)""",
        rf"(?i)(--[\w.-]{{0,40}}{_NAME} +)\S+",
        r"""(\blogin\((?:key=)?["'])[^"'\n]+""",
        r"()\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|sk-[\w-]{20,}|wandb_v1_\w{20,}|AKIA\w{16})",
    )
]


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _ENDS_IN_NAME.search(name):
            text = text.replace(value, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact_command(words: Sequence[str]) -> list[str]:
    """Redact each word of a command line, and hide the word after a flag such as `--api-key`."""
    return [
        HIDDEN if before.startswith("-") and "=" not in before and _ENDS_IN_NAME.search(before) else redact(word)
        for before, word in itertools.pairwise(["", *words])
    ]
