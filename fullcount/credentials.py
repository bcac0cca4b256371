"""Takes passwords and tokens out of URLs, wherever text is shown or stored."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

# It ends before a sentence's punctuation. In JSON text, it goes on through an escaped character.
_URL = re.compile(r"""://(?<=\w://)(?:[^\s"'<>`\\]|\\u)*[^\s"'<>`\\.,:;)\]}]""")
_HTTP = re.compile(r"https?$", re.IGNORECASE)
# A password may hold an unescaped / or @. A colon that is followed by a port is no password's.
_PASSWORD = re.compile(r"^://[^/:?#\[]*:(?!\d*(?:[/?#;]|$)).*@")
_USER = re.compile(r"^://[^/?#]*@")
_PARAMETERS = re.compile(r"(?:[?#]|;(?=[\w.-]+=)).*")
_DIGEST = re.compile(r"\?~[0-9a-f]{8}")
# The parameters that grant access and do not choose the object, as the usual services name them.
_CREDENTIAL = re.compile(
    r"(x-(amz|goog|oss)-.*|(.*[_-])?(sig|auth|pass|pwd|jwt)"
    r"|.*(token|secret|passw|credential|signature|authoriz|(api|access|account).?key).*)=.*",
    re.IGNORECASE,
)
# These are the terms of a signature, where there is one: Azure's, CloudFront's and Google's.
_TERMS = re.compile(
    r"(s[vsrptei]|s[ipr][prt]|sk([vest]|[ot]id)|exp\w*|policy|key-pair-id|googleaccessid)=.*",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """Any text, with its URLs as we record them.

    Any parameter on a web server may be a token, so none is kept. Those that are not known to be
    credentials leave a digest, since they may choose the object.
    """

    def redact(url: re.Match[str]) -> str:
        is_web = _HTTP.search(text[max(0, url.start() - len("https")) : url.start()])
        rest = _PASSWORD.sub("://", url[0])
        rest = _USER.sub("://", rest) if is_web else rest
        if not (found := _PARAMETERS.search(rest)) or _DIGEST.fullmatch(found[0]):
            return rest
        parameters = re.split(r"[?#;&]", found[0])[1:]
        choosing = [parameter for parameter in parameters if not _CREDENTIAL.fullmatch(parameter)]
        if choosing != parameters:
            choosing = [parameter for parameter in choosing if not _TERMS.fullmatch(parameter)]
        elif not is_web:  # It is part of a name, or a glob.
            return rest
        digest = hashlib.sha256("&".join(choosing).encode(errors="replace")).hexdigest()[:8]
        return rest[: found.start()] + (f"?~{digest}" if choosing else "")

    return _URL.sub(redact, text) if "://" in text else text


def without_credentials(value: Any) -> Any:
    """Settings, with `redacted` applied to all their text."""
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, Mapping):
        return {key: without_credentials(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_credentials, value))
    return value


def has_credentials(text: str) -> bool:
    """Whether a URL in it has a password, or a parameter that is known to be a credential."""
    return any(
        _PASSWORD.match(url) or any(map(_CREDENTIAL.fullmatch, re.split(r"[?#;&]", url)[1:]))
        for url in _URL.findall(text)
    )
