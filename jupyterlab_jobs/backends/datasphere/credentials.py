"""Gets an IAM token, and renews it as it ages. No message from here holds a token or a key."""

from __future__ import annotations

import asyncio
import json
import math
import re
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from jupyterlab_jobs.backends.datasphere.settings import DataSphereSettings
from jupyterlab_jobs.backends.remote.tracked import BackendContext
from jupyterlab_jobs.model.errors import InputError, SignInError
from jupyterlab_jobs.model.text.files import read_text

TOKEN_VARIABLE = "YC_IAM_TOKEN"

_AUDIENCE = "https://iam.api.cloud.yandex.net/iam/v1/tokens"
_TOKEN = re.compile(r"[\w.=+/~-]{20,}", re.ASCII)
_RENEW_SECONDS = 3600  # A token lasts up to twelve hours.
_YC_SECONDS = 30
_YC_RETRY_SECONDS = 600  # Each try may open a browser.

Exchange = Callable[[str], Awaitable[tuple[str, float]]]  # a JWT for a token and its life


class Credentials:
    """The backend's token, from a key, a file, a variable or `yc`."""

    def __init__(self, context: BackendContext[DataSphereSettings], exchange: Exchange) -> None:
        self._settings = context.settings
        self._context = context
        self._exchange = exchange
        self._token = ""
        self._renew_at = -math.inf
        self._refused: set[str] = set()
        self._yc_failure: tuple[float, str] | None = None
        self._lock = asyncio.Lock()

    @property
    def source(self) -> str:
        settings = self._settings
        if path := settings.key_file or settings.token_file:
            return path
        return f"${TOKEN_VARIABLE}" if self._is_in_variable else "`yc iam create-token`"

    @property
    def remedy(self) -> str:
        then = f"run `jupyter jobs doctor {self._settings.name}`"
        if self._settings.key_file:
            return "Check that the key and its service account still exist."
        if self._settings.token_file:
            return "Put a new token in that file."
        if self._is_in_variable:
            return f"Set a new one and {then}. With `key-file` or `yc`, tokens renew themselves."
        return f"Run `yc init`, and then {then}."

    async def token(self) -> str:
        async with self._lock:
            if time.monotonic() >= self._renew_at:
                self._token, seconds = await self._obtain()
                self._renew_at = time.monotonic() + min(seconds / 2, _RENEW_SECONDS)
            return self._token

    def refuse(self, token: str) -> None:
        self._refused.add(token)
        if token == self._token:
            self._renew_at = -math.inf

    def forget_refusals(self) -> None:
        """Try everything again, since the user is here and may have signed in."""
        self._yc_failure = None
        self._refused.clear()

    def without_secrets(self, text: str) -> str:
        for token in filter(None, (self._token, *self._refused)):
            text = text.replace(token, "********")
        return text

    @property
    def _is_in_variable(self) -> bool:
        return not self._settings.yc_profile and bool(self._context.environment.get(TOKEN_VARIABLE))

    async def _obtain(self) -> tuple[str, float]:
        if path := self._settings.key_file:
            return await self._exchange(_signed_request(path))
        if path := self._settings.token_file:
            return self._checked(_read(path)), 0
        if self._is_in_variable:
            token = self._checked(self._context.environment[TOKEN_VARIABLE])
            # An older job's environment must not displace a token that still works.
            return (self._token if token in self._refused else token), 0
        if self._yc_failure and time.monotonic() < self._yc_failure[0]:
            raise SignInError(self._yc_failure[1])
        try:
            return await asyncio.to_thread(self._from_yc), math.inf
        except SignInError as error:
            self._yc_failure = (time.monotonic() + _YC_RETRY_SECONDS, str(error))
            raise

    def _checked(self, text: str) -> str:
        if not _TOKEN.fullmatch(token := text.strip()):
            raise SignInError(
                f"{self.source} does not hold an IAM token, as `yc iam create-token` prints one."
            )
        return token

    def _from_yc(self) -> str:
        environment, profile = self._context.environment, self._settings.yc_profile
        if not (program := shutil.which("yc", path=environment.get("PATH"))):
            raise SignInError(
                f"{self._settings.name} has no way to sign in. Give it a `key-file` or a "
                f"`token-file`, set {TOKEN_VARIABLE}, or install `yc` and run `yc init`."
            )
        command = [program, "iam", "create-token", "--no-user-output"]
        try:
            done = subprocess.run(
                [*command, *(["--profile", profile] if profile else [])],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_YC_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise SignInError(f"`yc` gave no token in {_YC_SECONDS} s. {self.remedy}") from None
        # Notes about a browser or an update may stand before and after it.
        tokens = [line for line in done.stdout.splitlines() if _TOKEN.fullmatch(line)]
        if done.returncode or not tokens:
            output = _TOKEN.sub("…", done.stderr.strip().partition("\n")[0])[:300]
            raise SignInError(f"`yc` gave no token: {output or 'it output nothing'}. {self.remedy}")
        return tokens[-1]


def _read(path: str) -> str:
    try:
        return read_text(Path(path))
    except InputError as error:
        raise SignInError(str(error)) from None


def _signed_request(path: str) -> str:
    import jwt

    text, now = _read(path), int(time.time())
    try:
        key = json.loads(text)
        claims = {"iss": key["service_account_id"], "aud": _AUDIENCE, "iat": now, "exp": now + 3600}
        return jwt.encode(claims, key["private_key"], "PS256", headers={"kid": key["id"]})
    except (ValueError, LookupError, TypeError, jwt.PyJWTError):
        raise SignInError(
            f"{path} is not a service account's authorized key. Make one with: "
            "yc iam key create --service-account-name NAME --output FILE"
        ) from None
