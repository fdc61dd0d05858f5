"""Takes credentials out of free text, such as logs and error messages, for which there can be no allow-list."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote
from urllib.request import getproxies

from draplugin.cluster.api import Api
from draplugin.cluster.types import Pod
from draplugin.ops.bundle.allowed import SETTINGS
from draplugin.ops.doctor.releases import flag_of

REDACTED = "[redacted]"

# A shorter value is taken out only where it stands alone, or little of the text would be left.
_SHORTEST_PART = 8
# These can keep no secret, and the text needs them.
_TRIVIAL = re.compile(r".?|true|false", re.IGNORECASE)
_NAMED_LIKE_A_SECRET = r"(?:token|password|passwd|secret|credentials?|(?:api|access|private|secret)[-_]?key)"
# In each, the first group stays.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(://)[^/\s]+(?=@)",
        r"(?i)(\bbearer +|authorization\\?['\"]?[:=] *\\?['\"]?basic +)[\w.~+/=-]{8,}",
        r"()eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----).*?(?=-----END|\Z)",
        rf"(?i)({_NAMED_LIKE_A_SECRET}(?:=['\"]?|['\"]: *['\"]))[^\s'\"&]+",
    )
]
# Each pattern needs one of these. Looking for them first is many times faster, on a fleet's logs.
_HINTS = ("://", "bearer", "basic", "eyj", "key", "token", "passw", "secret", "credential")


class Scrubber:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        """Beside whatever looks like a credential, it takes out these values."""
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        # Longest first, since one may be a part of another.
        self._secrets = sorted((line for line in lines if not _TRIVIAL.fullmatch(line)), key=len, reverse=True)
        self._long = [secret for secret in self._secrets if len(secret) >= _SHORTEST_PART]
        # A number that is a part of a time, a version or an address does not stand alone.
        short = "|".join(
            rf"(?<!\d[.:-]){secret}(?![.:-]\d)" if secret.isdigit() else re.escape(secret)
            for secret in self._secrets[len(self._long) :]
        )
        self._short = short and re.compile(rf"(?<![^\W_])(?:{short})(?![^\W_])")

    def plus(self, secrets: Iterable[str]) -> "Scrubber":
        return Scrubber([*self._secrets, *secrets])

    def __call__(self, text: str) -> str:
        for secret in self._long:
            text = text.replace(secret, REDACTED)
        if self._short:
            text = self._short.sub(REDACTED, text)
        if any(map(text.lower().__contains__, _HINTS)):
            for pattern in _PATTERNS:
                text = pattern.sub(rf"\g<1>{REDACTED}", text)
        return text


def operators_secrets(api: Api) -> Iterator[str]:
    """The kubeconfig's credentials and the proxies, which an error about a connection may quote."""
    settings = api.load().configuration
    yield from (str(header).rpartition(" ")[2] for header in settings.api_key.values())
    for url in filter(None, [settings.proxy, *(url for scheme, url in getproxies().items() if scheme != "no")]):
        password = url.rpartition("@")[0].rpartition(":")[2]
        yield from (url, password, unquote(password))


def pods_secrets(pod: Pod) -> Iterator[str]:
    """What the operator has added with extraEnv and extraArgs. A driver that refuses a flag quotes it in its log."""
    variables = {f"DRAPLUGIN_{name}" for name in (*SETTINGS, "MPS_SHM_SIZE")}
    flags = {f"--{flag_of(name)}" for name in SETTINGS}
    for container in pod["spec"]["containers"]:
        yield from (each.get("value", "") for each in container.get("env") or [] if each["name"] not in variables)
        arguments = container.get("args") or []
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            flag, _, value = argument.partition("=")
            if previous not in flags and flag not in flags:
                yield value if argument.startswith("--") else argument
