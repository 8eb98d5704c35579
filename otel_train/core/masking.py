"""Finds the secrets in names and in text. Every search takes time linear in the text's length."""

from __future__ import annotations

import re
import urllib.parse

MASK = "***"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r"[a-z]*pass(word|wd|phrase)s?|pwd|(client)?secrets?|credentials?|creds|authorization|cookies?"
    r"|dsn|webhook|jwt|(api|access|private|secret)keys?|(access|auth|api|hf|github)token"
)
# The word before `key`, `pass` or `token` that makes it a credential.
_ISSUERS = {"api", "access", "private", "ssh", "account", "auth", "license", "signing", "wandb"}
_ISSUERS |= {"encryption", "openai", "anthropic", "aws", "hf", "comet", "subscription", "azure"}
_ISSUERS |= {"db", "smtp", "redis", "proxy", "admin", "master", "app", "client", "bearer", "hub"}
# The word before `token` that makes it a count, or a part of a vocabulary.
_VOCABULARY = {"pad", "eos", "bos", "unk", "sep", "cls", "mask", "per", "start", "end", "stop"}
_VOCABULARY |= {"eod", "eot", "image", "video", "audio", "special", "next", "first", "last"}
_VOCABULARY |= {"n", "num", "max", "min", "new", "total", "blank", "padding", "unknown", "class"}
_VOCABULARY |= {"delimiter", "placeholder", "initializer", "prefix", "suffix", "think", "eol"}
_VOCABULARY_VALUE = re.compile(r"-?\d{1,7}|<.{1,40}>|\[[A-Z_]{1,20}\]")
# Secrets only as parameters of a URL.
_QUERY_NAME = re.compile(r"key|sig|pass|([\w-]*-)?signature", re.IGNORECASE)

_QUOTE = r"""\\{0,7}["']"""  # with the backslashes that it has in JSON inside JSON
_BYTES = rf"(?:b(?={_QUOTE}))?"
# Between two words of a command, which may have been printed as a list.
_GAP = rf"(?:[ \t]+|{_QUOTE}, ?{_QUOTE})"
_SCHEME = r"(?i:bearer|basic|token|digest|negotiate|api-?key)[ \t]+"
# A name, and what ties it to a value. Only the start of a word can begin a match.
_NAMED = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]+)(?:
        (?P<record>[\s,"'\\]+(?i:value)(?:{_QUOTE})?[ \t]*[:=][ \t]*)
      | (?P<closed>{_QUOTE}\]?)?[ \t]*(?P<sign>[:=])[ \t]*{_BYTES}
      | (?P<item>{_QUOTE},\s*){_BYTES}(?={_QUOTE})
      | (?P<pydantic>\n[ ][ ][^\n]{{0,300}}?\binput_value=){_BYTES}
      | (?P<space>(?:\s|\\\n)+)
    )""",
    re.VERBOSE,
)
_OPENING_QUOTE = re.compile(_QUOTE)
_CLOSING_QUOTE = rf"{_QUOTE}(?![^\s,;)\]}}])"
# Where a value with no quotes of its own ends.
_END_OF_WORD = re.compile(rf"\s|[&;,][\w.-]+=|{_CLOSING_QUOTE}")
_END_OF_LINE = re.compile(r"[\r\n]")
_END_OF_ITEM = re.compile(r"[\s,}\]]")
_LEADING_SCHEME = re.compile(_SCHEME)
_AFTER_SET = re.compile(rf"\bset(?:env)?{_GAP}$")
_START_OF_PAIR = re.compile(rf"(?:[(\[]b?|\\){_QUOTE}$")
_BRACKET = re.compile(r"[][{}]")

# A path has one slash left of the two, and JSON may escape them.
_AFTER_SCHEME = re.compile(r"(?<=\w)(:(?:\\?/){1,2})")
_LOGIN = re.compile(r"""(?:[^\s/?#"@]*|[^\s/?#"@:]*:(?!\d*/|\d+[?#,])[^\s"@]*)(?:@[^\s/?"@]*)*@""")
_ENCODED = re.compile(r"""[^\s&=?"']+""")
# Secrets that their form or their place gives away. The group `kept` is no part of the secret.
_FORMS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?P<kept>\bBearer[ \t]+)[\w.~+/=-]+",
        rf"""(?P<kept>(?<![^\s"'])(?:-u|--user|--proxy-user)(?:=|{_GAP})["']?[^\s:]{{1,200}}:)"""
        r"""[^\s"']+""",
        r"""(?P<kept>(?<![^\s="'])[\w.-]+:)[^\s@/"']{1,200}(?=@(?!sha256)[A-Za-z])""",
        rf"""(?P<kept>\bwandb{_GAP}login(?:{_GAP}(?:--|https?:)[^\s"']+){{0,4}}{_GAP})"""
        r"(?!https?:)\w[\w-]+",
        rf"(?P<kept>\b(?:(?:docker|podman|az|oc){_GAP}login|sshpass|mysql)\b[^\n]{{0,200}}?"
        rf"""(?<=[\s"'])-p{_GAP}?)[^\s"']+""",
        # pydantic cuts the middle out of a long input, and with it the names of its values.
        r"(?P<kept>\binput_value=)\{[^\n]{0,100}\.\.\.[^\n]{0,100}\}",
        r"(?P<kept>hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]+",
        r"(?P<kept>-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[^-]+",
        r"(?P<kept>)(?<![\w-])(?:hf_|gh[pousr]_|sk-)[A-Za-z0-9]{30,}",
        r"(?P<kept>)(?<![\w-])(?:github_pat_|glpat-|xox[abp]-|sk-ant-|sk-proj-)[\w-]{20,}",
    )
)


def name_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def is_secret(name: str, value: str = "") -> bool:
    """Whether a value under this name is a secret. `value` is its text, where it has any."""
    words = name_words(name)
    if not words or value.lower() in ("true", "false", "none", "null"):
        return False
    if any(map(_SECRET_WORD.fullmatch, words)):
        return True
    last = words[-1]
    before = words[-2] if len(words) > 1 else ""
    if last in ("key", "keys", "pass", "token", "tokens") and before in _ISSUERS:
        return True
    if last == "token":
        return before not in _VOCABULARY and not (before and _VOCABULARY_VALUE.fullmatch(value))
    return bool(last == "auth")


def without_scheme(value: str) -> str:
    """The token alone, of a header's value such as `Bearer abc`."""
    return value[scheme.end() :] if (scheme := _LEADING_SCHEME.match(value)) else value


def masked(text: str) -> str:
    """The text, less the secrets in its URLs, command lines, headers, JSON and YAML."""
    text = _without_plain_secrets(text)
    return _ENCODED.sub(_without_encoded_secret, text) if "%" in text else text


def _without_plain_secrets(text: str) -> str:
    if "@" in text:
        text = _without_logins(text)
    for form in _FORMS:
        text = form.sub(rf"\g<kept>{MASK}", text)
    return _without_named_values(text)


def _without_encoded_secret(match: re.Match[str]) -> str:
    """As in a URL that is a parameter of another."""
    decoded = urllib.parse.unquote(match[0])
    has_secret = decoded != match[0] and _without_plain_secrets(decoded) != decoded
    return MASK if has_secret else match[0]


def _without_logins(text: str) -> str:
    parts = _AFTER_SCHEME.split(text)
    for index in range(2, len(parts), 2):
        if login := _LOGIN.match(parts[index]):
            parts[index] = f"{MASK}@{parts[index][login.end() :]}"
    return "".join(parts)


def _without_named_values(text: str) -> str:
    kept: list[str] = []
    copied = position = 0
    while match := _NAMED.search(text, position):
        position = match.end()
        name, before = match["name"], text[max(match.start() - 16, 0) : match.start()]
        is_signature = before.endswith(("?", "&")) and bool(_QUERY_NAME.fullmatch(name))
        if not ((is_signature or is_secret(name)) and _has_value(match, before)):
            continue
        start, position = _value_span(match, before)
        if start < position and (is_signature or is_secret(name, text[start:position])):
            kept += [text[copied:start], MASK]
            copied = position
    return "".join([*kept, text[copied:]])


def _has_value(match: re.Match[str], before: str) -> bool:
    """Whether what follows the name is its value, and not just the next word."""
    # As in `aws configure set NAME VALUE`.
    is_set = "_" in match["name"] and bool(_AFTER_SET.search(before))
    is_option = match["name"].startswith("-") or is_set
    if match["space"]:
        return is_option and not match.string.startswith("--", match.end())
    if match["item"]:
        starts_pair = bool(_START_OF_PAIR.search(before))
        return (is_option or starts_pair) and not match.string.startswith("--", match.end() + 1)
    return not (match["sign"] == ":" and before.endswith("/"))  # a host's port, or an image's tag


def _value_span(match: re.Match[str], before: str) -> tuple[int, int]:
    text, start = match.string, match.end()
    if quote := _OPENING_QUOTE.match(text, start):
        return quote.end(), _find(re.compile(rf"(?<!\\){re.escape(quote[0])}"), text, quote.end())
    if text.startswith(("[", "{"), start):
        depth = 0
        for bracket in _BRACKET.finditer(text, start):
            depth += 1 if bracket[0] in "[{" else -1
            if not depth:
                return start, max(bracket.end(), _find(_END_OF_ITEM, text, bracket.end()))
        return start, len(text)
    if match["closed"]:
        return start, _find(_END_OF_ITEM, text, start)
    if match["sign"] == ":" or match["name"].lower() == "cookie":
        # A header's value has spaces in it, so it ends with its line or its quotes.
        is_quoted = before.endswith(("'", '"'))
        end = re.compile(rf"[\r\n]|\\?{before[-1]}") if is_quoted else _END_OF_LINE
        return start, _find(end, text, start)
    scheme = _LEADING_SCHEME.match(text, start)
    return start, _find(_END_OF_WORD, text, scheme.end() if scheme else start)


def _find(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.search(text, start)
    return match.start() if match else len(text)
