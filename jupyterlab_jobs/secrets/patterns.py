"""Recognises secrets in variables, text and files, so that none is sent unasked."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

# The patterns are compiled when first used, since every job imports this module.
_TOKEN = (
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|gsk|npm|r8|gh[pousr]|[sr]k_live)_[A-Za-z0-9]{20,}|github_pat_\w{20,}|wandb_v1_\w{20,}"
    r"|(?:sk|glpat|xox[abeprs])-(?=[\w-]{0,60}[A-Z0-9])(?=[\w-]{0,60}[A-Za-z0-9]{12})[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])|AIza[\w-]{35}(?![\w-])|dapi[0-9a-f]{32}"
    r"|(?:pypi-AgE|ya29\.|y0_|AQVN)[\w-]{32,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}"
    r"|https://(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/[\w/-]{20,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?!['\"])[^'\"]{0,8000}?(?:-----END[A-Z -]*-|\Z)"
)
_IN_URL = r"://(?:[^/\s:@'\"]*:([^/\s'\"]+)|(\w{20,}))@"
_IN_QUERY = r"[?&]([\w-]+)=([^&\s'\"#]+)"
_IN_CONNECTION = r"(?i)(?:;\s*|\w=\S{1,200} )(password|pwd|\w*(?:account|access)key)=([^;\s'\"]+)"
_IN_HEADER = (
    r"(?i:authorization['\"]?\s*[:=]\s*['\"]?(?:bearer|basic|token|api-?key|oauth) +)"
    r"([\w.~+/=-]+)|\bBearer +((?=\S*\d)[\w.~+/=-]{8,})"
)
_SETTING = (
    r"""(?<![\w.-])([\w.-]{1,80})(['"]?)\]?(?:: ?str)? *[:=][ \t]*"""
    r"""(?:"(.*?)"|'(.*?)'|([^\s,;'"]+))"""
)

_PASSWORDS = r"secret|password|passwd|passphrase|credentials?|(api|access|secret|private)key"
_SECRET_PREFIXES = (
    r"api|access|auth|bearer|refresh|private|secret|client|license|account|bot|admin|master"
    r"|encryption|signing|hf|hub|huggingface|gh|github|gitlab|wandb|openai|aws|slack|db|user"
)
# Before `token` or `key`, these mean a tokenizer's special token or the key of a table.
_HARMLESS_PREFIXES = (
    r"eos|bos|eot|pad|padding|unk|unknown|oov|sep|cls|mask|start|end|stop|special|image|video|audio"
    r"|next|last|first|per|max|min|num|n|sort|group|join|merge|index|primary|foreign|partition"
    r"|cache|dict|label|text|input|output|target|metric|column|object|s3|public|rng|prng|random"
    r"|forward|backward|second|single|use|no"
)
# A name that ends in one of these describes a secret, and does not hold it.
_METADATA_SUFFIXES = (
    r"file|path|dir|folder|name|names|type|length|len|size|count|limit|budget|ids?|index|idx|env"
    r"|var|field|column|col|pattern|prefix|format|mode|method|backend|provider|enabled|required"
    r"|stdin|prompt|helper|endpoint|ur[il]|host|port|sock|timeout|ttl|rate|level|dim|dropout|at"
    r"|header|regex|re"
)
_NO_VALUE = (
    r"(?i)[-+]?\d{0,3}(\.\d+)?|true|false|yes|no|on|off|none|null|nil|auto|\*+|\.+|[\[{(|>~]"
    r"|\$\{.*\}|\$(?-i:[A-Z_][A-Z0-9_]*|[a-z_]+)|\$\(.*|\{[\w.{} ]*\}|%(\(\w+\))?s|<.*>|\[\w*\]"
)
_EXAMPLE = r"(?i)pass(word|wd)?|pwd|secret|token|x+|changeme|your[_-].*|.*([_-]here|\.\.\.|example)"

_SECRET_FOLDERS = {".aws", ".ssh", ".gnupg", ".kube", ".azure", ".kaggle", ".secrets"}
_SECRET_FILE = (
    r"\.env(?!.*\.(example|sample|template|dist)$)([.-].*)?|[._]netrc|\.pgpass|\.git-credentials"
    r"|\.htpasswd|\.s3cfg|\.vault-token|kaggle\.json|id_(rsa|dsa|ecdsa|ed25519)"
    r"|\.?(secrets?|credentials)(\.(json|ya?ml|toml|ini|env))?|client_secrets?.*\.json"
    r"|.*\.(p12|pfx|jks|keystore|ppk|kdbx|keytab)"
)
_SETTINGS = {"", ".env", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".cnf"}
_SETTINGS |= {".properties", ".tfvars", ".config"}
_SOURCES = {".py", ".sh", ".r"}
LARGEST_SEARCHED = 1 << 16
_LARGEST = {
    **dict.fromkeys((*_SETTINGS, *_SOURCES, ".pem", ".key"), LARGEST_SEARCHED),
    **dict.fromkeys((".txt", ".csv", ".xml", ".token", ".secret", ".asc", ".p8", ".bak"), 1 << 13),
}
# Every pattern needs one of these, and most text has none.
_TOKEN_STARTS = (
    *("hf_", "gsk_", "npm_", "r8_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "k_live_", "_pat_"),
    *("_v1_", "sk-", "glpat-", "xox", "AKIA", "ASIA", "AIza", "dapi", "pypi-", "ya29.", "y0_"),
    *("AQVN", "eyJ", "hooks", "PRIVATE KEY"),
)
_HINTS = ("key", "token", "secret", "pass", "pwd", "auth", "bearer", "credential", "://", "sig=")


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable, of the environment or of Python, is a secret or holds one."""
    return is_secret_setting(name, value) or any(secrets_in(value))


def is_secret_setting(name: str, value: str) -> bool:
    """Whether a setting's name says that its whole value is a secret."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+3?", name)]
    if words[-3:] == ["access", "key", "id"] or words[-2:] == ["webhook", "url"]:
        words.pop()
    if not words or re.fullmatch(_METADATA_SUFFIXES, words[-1]) or re.fullmatch(_NO_VALUE, value):
        return False
    for before, word in zip(["", *words], words, strict=False):
        if re.fullmatch(rf"\w*({_PASSWORDS})|({_SECRET_PREFIXES})token", word):
            return not _is_path(value)
        is_ambiguous = word in ("token", "key", "pass", "pwd", "pat", "auth", "cookie", "webhook")
        if (is_ambiguous or word == "dsn") and not re.fullmatch(_HARMLESS_PREFIXES, before):
            is_variable = name.isupper() and (before or word != "key")
            is_qualified = re.fullmatch(_SECRET_PREFIXES, before) or word == "pwd"
            if is_variable or is_qualified or _looks_random(value, 8 if word == "token" else 20):
                return not _is_path(value)
    return False


def is_secret_argument(name: str, value: str) -> bool:
    """Like `is_secret_setting`, for an option or parameter, where a bare `token` is secret."""
    name = name.lstrip("-+")
    return is_secret_setting(name.upper() if name in ("token", "pass") else name, value)


def is_example(value: str) -> bool:
    """Whether a value is only a placeholder, such as `changeme`."""
    return bool(re.fullmatch(_EXAMPLE, value))


def may_hold_secret(text: str) -> bool:
    return any(map(text.lower().__contains__, _HINTS)) or any(map(text.__contains__, _TOKEN_STARTS))


def secrets_in(text: str) -> Iterator[str]:
    """Yield the secrets that show by their form: known tokens, and passwords in URLs and such."""
    if not may_hold_secret(text):
        return
    yield from _tokens_in(text)
    lowered = text.lower()
    found = [match[1] or match[2] for match in re.finditer(_IN_URL, text)]
    if "authorization" in lowered or "bearer" in lowered:
        found += [match[1] or match[2] for match in re.finditer(_IN_HEADER, text)]
    if any(name in lowered for name in ("password=", "pwd=", "key=")):
        found += [match[2] for match in re.finditer(_IN_CONNECTION, text)]
    found += re.findall(r"(?i)^(?:password|pwd)=([^;\s'\"]+);", text)
    found += [
        value
        for name, value in re.findall(_IN_QUERY, text)
        if is_secret_setting(name, value) or re.fullmatch(r"(?i)sig|(.*-)?signature", name)
    ]
    yield from (value for value in found if value.isdecimal() or not re.fullmatch(_NO_VALUE, value))


def secret_settings_in(text: str, *, quoted_only: bool = False) -> Iterator[str]:
    """Yield the values of `password = x` and the like. `quoted_only` is for source code."""
    if not may_hold_secret(text):
        return
    text = re.sub(r"""(setdefault|putenv)\((.\w+.),""", r" \2=", text)
    for name, name_quote, double, single, bare in re.findall(_SETTING, text):
        # In JSON a bare value is a number, such as a word's place in a vocabulary.
        value = double or single or ("" if quoted_only or name_quote else bare)
        # In code, a name in capitals is a constant, such as SCORE_KEY, and seldom a variable.
        is_constant = quoted_only and not re.fullmatch(r"(?=.*\d)[\w.+/=-]+", value)
        # A value that repeats its name is a label, or the name of a header.
        is_word = value and " " not in value and not _words(name).endswith(_words(value))
        if is_word and is_secret_setting(
            name.lower() if is_constant and name.isupper() else name, value
        ):
            yield value


def is_secret_file(path: Path) -> bool:
    """Whether a file looks secret by its name, its folder or, if it is small text, its content."""
    name = path.name.lower()
    if re.fullmatch(_SECRET_FILE, name) or not _SECRET_FOLDERS.isdisjoint(path.parts):
        return not (name.endswith(".pub") or os.path.isdir(path))  # noqa: PTH112
    suffix = os.path.splitext(name)[1]  # noqa: PTH122 - faster, for 100,000 files
    suffix = "" if name.startswith(".env") else suffix
    if suffix not in _LARGEST or not (data := _read_small(path, _LARGEST[suffix])):
        return False
    if suffix in (".pem", ".key"):
        is_public = re.search(rb"BEGIN [A-Z ]*(CERTIFICATE|PUBLIC KEY|PARAMETERS)", data)
        return b"PRIVATE KEY" in data or not (is_public or data.startswith((b"PK", b"<?xml")))
    if b"\0" in data:
        return False
    text = data.decode(errors="replace").strip()
    if suffix not in _SOURCES and re.fullmatch(r"[^\s{\[]{6,}", text):
        # One word alone, as in api_key.txt.
        is_kept_as_secret = path.parent.name in ("secrets", "credentials")
        if is_kept_as_secret or is_secret_setting(name.removesuffix(".txt"), text):
            return True
    if not may_hold_secret(text):
        return False
    found = [*_tokens_in(text)]
    # Comments and docstrings show made-up passwords.
    text = re.sub(r'(?ms)^[ \t]*(#[^\n]*|r?""".*?""")', "", text)
    found += secrets_in(text)
    if suffix in _SETTINGS:
        found += secret_settings_in(text)
        found += re.findall(r'(?:client-key-data:|"auth":)\s*"?([\w+/=]{16,})', text)
    elif suffix in _SOURCES:
        constants = "\n".join(re.findall(r"(?m)^(?:export )?\w+ ?=.*", text))
        found += secret_settings_in(constants, quoted_only=suffix != ".sh")
    return not all(map(is_example, found))


def _words(text: str) -> str:
    return re.sub(r"[\W_]+", " ", f" {text.lower()}")


def _tokens_in(text: str) -> list[str]:
    return re.findall(_TOKEN, text) if any(map(text.__contains__, _TOKEN_STARTS)) else []


def _read_small(path: Path, largest: int) -> bytes:
    try:
        status = path.stat()
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= largest
        return path.read_bytes() if is_small else b""
    except OSError:
        return b""


def _looks_random(value: str, shortest: int) -> bool:
    """Whether a value looks generated, unlike a word, a column's name or a path."""
    is_mixed = re.search(r"\d.*\d", value) and re.search(r"[A-Za-z]", value)
    has_run = re.search(rf"[A-Za-z0-9+=]{{{shortest * 3 // 4}}}", value)
    return bool(len(value) >= shortest and is_mixed and has_run and not re.search(r"[\s\\]", value))


def _is_path(value: str) -> bool:
    """Whether a value only says where a secret is, as in GOOGLE_APPLICATION_CREDENTIALS."""
    return ("/" in value or "." in value) and os.path.exists(value)  # noqa: PTH110
