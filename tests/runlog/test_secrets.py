import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pydantic
import pytest

import otel_train
from otel_train.core.config import read_config
from tests.support.models import Gpt


def stored(value):
    return read_config("config", {"setting": value})["setting"]


# In each text, the secret is what stands between « and ».
TEXTS = [
    "https://host/f?token=«s3»&limit=5",
    "--data=https://host/f?a=1&api_key=«s3»",
    "https://a.blob.core.windows.net/c?sv=2024&sig=«s3%2Bx»&sp=r",
    "https://b.s3.amazonaws.com/o?X-Amz-Signature=«s3»&X-Amz-Expires=60",
    "https://host/login?next=«https%3A%2F%2Fh%2F%3Ftoken%3Ds3»&a=1",
    "s3://«AKIA:wJal/s3»@bucket/data",
    "git+https://«ann:p@ss»@host/repo@v1",
    "redis://«:s3»@cache:6379 https://«s3»@host",
    "ann:«s3»@db.local/set",
    "Server=db;Password=«s;3»;Database=runs",
    "python train.py --hf_token «s3» --lr 0.1 -password  «s3»",
    'python train.py --password \'«two words»\' --api-key="«a \\" b»" --seed 1',
    "python train.py --hub-token \\\n  «s3» \\\n  --seed 1",
    "--env=HF_TOKEN=«s3»",
    "PGPASSWORD=«s3» psql; wandb login «0a1b2c»; curl -u ann:«s3» host",
    "+logger.wandb.api_key=«s3»",
    "curl -H 'X-Api-Key: «s 3»' -H \"Authorization: «Basic czM=»\" host",
    "Accept: */*\r\nCookie: «a=s3; b=s3»\r\nHost: h",
    "Authorization=«Bearer s3»,x-team=speech",
    "send Bearer «s3» along",
    '{"secret": "«s\\"3»", "n_token": 5, "password": «1234», "credentials": «{"a": ["s3"]}»}',
    '"{\\"api_key\\": \\"«s3»\\", \\"lr\\": 1}"',
    '[{"name": "HF_TOKEN", "value": "«s3»"}, {"name": "SEED", "value": "1"}]',
    "['train.py', '--token', '«s3»', '--lr', '1'] [('X-Auth-Token', '«s3»')]",
    "db:\n  password: «two words»\nenv:\n- name: HF_TOKEN\n  value: «s3»\nlr: 1",
    "os.environ['HF_TOKEN'] = '«s3»'",
    f"login «hf_{'x' * 34}» https://hooks.slack.com/services/«T0/B0/s3»",
]


@pytest.mark.parametrize("text", TEXTS)
def test_a_secret_in_a_text_is_masked_and_the_rest_of_the_text_stays(text):
    first, *others = text.split("«")
    expected = "***".join([first, *(other.partition("»")[2] for other in others)])
    assert stored(text.replace("«", "").replace("»", "")) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([("Authorization", "s3"), ("Accept", "*")], [["Authorization", "***"], ["Accept", "*"]]),
        ({"name": "HF_TOKEN", "value": "s3"}, {"name": "HF_TOKEN", "value": "***"}),
        ({"Value": "s3", "Key": "db_pass"}, {"Value": "***", "Key": "db_pass"}),
        (["--password", "two words", "-u", "ann:s3"], ["--password", "***", "-u", "***"]),
        (["--token", 12345, "-H", "Cookie: s3"], ["--token", "***", "-H", "Cookie: ***"]),
        (Path("https://ann:s3@host/x"), "https:/***@host/x"),
        ({"ftp://a:s3@h": 1, "ftp://b:s3@h": 2}, {"ftp://***@h": 1, "ftp://***@h (2)": 2}),
        ({"api_tokens": ["s3"], "bot_token": "s3"}, {"api_tokens": "***", "bot_token": "***"}),
    ],
)
def test_a_secret_in_a_pair_a_path_or_a_key_is_masked(value, expected):
    assert stored(value) == expected


@pytest.mark.parametrize(
    "value",
    [
        {"n_token": 267735, "num_token": "many", "max_tokens": 5, "d_token": 192, "two_pass": 1},
        {"eos_token": "</s>", "tool_token": "<|tool|>", "tokenizer": "gpt2", "sort_key": "length"},
        {"name": "max_tokens", "value": 5},
        ["--use_auth_token", "--n_token", "9", "--eos-token", "end", "--tokenizer", "gpt2"],
        "train.py --use_auth_token --n_token 9 --d_token=192 --use_auth_token=False key=text",
        '{"eos_token": "</s>", "max_tokens": 5, "hub_token": null}',
        "hf://datasets/org/set@main https://auth:8080/a@b https://host?mail=ann@host.org",
        "git@host:org/repo.git image:1.0@sha256:0a1b ndcg:recall@10 C:/Users/ann@home",
        "Predict the next token of the secret text, 100% of the time.",
    ],
)
def test_what_only_looks_like_a_secret_stays(value):
    assert stored(value) == value


@pytest.mark.parametrize(
    "unit",
    ["a", "A", " ", "\\", "a=", "=a:", "a://b:", "a:/b@", "%41", "token=[", "--token '", "-u "],
)
def test_a_long_text_is_read_to_its_end(unit):
    """A search that is quadratic in the length would run into the suite's timeout."""
    text = "@ token" + unit * (200_000 // len(unit)) + "\n'' https://host/f?password=s3cr3t"
    assert "s3cr3t" not in json.dumps(stored(text))


SECRET = "Zq7Xk9Lm2Pw4Rt6Yv8Bn"


def logged(error, folder, **options):
    """All that the run log holds of a run that has failed with this error."""
    with pytest.raises(type(error)), otel_train.instrument(Gpt(), log_dir=folder, **options):
        raise error
    [text] = [path.read_text() for path in folder.glob("*/*.jsonl")]
    assert '"message"' in text
    return text


def invalid_token():
    try:
        pydantic.create_model("Config", hf_token=(int, ...))(hf_token=SECRET)
    except pydantic.ValidationError as error:
        return error


def missing_field():
    try:
        pydantic.create_model("Config", lr=(int, ...))(note="x" * 50, hf_token=SECRET)
    except pydantic.ValidationError as error:
        return error


@pytest.mark.parametrize(
    "error",
    [
        *(
            subprocess.CalledProcessError(1, form(command))
            for form in (list, " ".join)
            for command in (
                ["wandb", "login", SECRET],
                ["wandb", "login", "--host", "https://wandb.local", "--relogin", SECRET],
                ["curl", "-u", f"me:{SECRET}", "url"],
                ["aws", "configure", "set", "aws_secret_access_key", SECRET],
                ["docker", "login", "-u", "me", "-p", SECRET, "registry"],
                ["mysql", "-u", "me", f"-p{SECRET}"],
                ["hf", "auth", "login", "--token", SECRET],
            )
        ),
        ValueError([(b"x-api-key", SECRET.encode())]),
        ValueError({b"authorization": f"Basic {SECRET}".encode()}),
        invalid_token(),
        missing_field(),
        *(OSError("x" * cut + f" https://u:{SECRET}@host/data") for cut in (3972, 3980)),
    ],
    ids=lambda error: str(error)[-60:],
)
def test_a_secret_in_an_exceptions_message_is_masked_before_that_is_cut(tmp_path, error):
    text = logged(error, tmp_path)
    assert SECRET[:8] not in text and SECRET[-8:] not in text and "***" in text


@pytest.mark.parametrize("secret", [SECRET, "hunter2", "p@ss/w0rd + \\ é"])
@pytest.mark.parametrize("source", ["config", "nested", "variable", "url", "argument"])
def test_the_very_value_of_a_secret_is_masked_wherever_it_appears(
    tmp_path, monkeypatch, source, secret
):
    config = {"note": f"see {secret}!"}
    if source in ("config", "nested"):
        config |= {"api_key": secret} if source == "config" else {"credentials": {"pass": secret}}
    elif source == "variable":
        monkeypatch.setenv("DB_PASSWORD", secret)
    elif source == "url":
        monkeypatch.setenv("DATABASE_URL", f"postgres://ann:{quote(secret, safe='')}@db/runs")
    else:
        monkeypatch.setattr(sys, "argv", ["train.py", "--hub-token", secret])
    error = RuntimeError(f"401 for «{secret}» «{quote(secret, safe='')}» «{repr(secret)[1:-1]}»")
    text = logged(error, tmp_path, config=config, tags=[secret], labels={"key": secret})
    run, *rows = map(json.loads, text.splitlines())
    [crash] = [row for row in rows if row["type"] == "incident"]
    assert crash["evidence"]["exception"]["message"] == "401 for «***» «***» «***»"
    assert (run["config"]["note"][:7], run["tags"], run["labels"]["key"]) == (
        "see ***",
        ["***"],
        "***",
    )


def test_a_variable_that_only_tells_of_a_secret_masks_nothing(tmp_path, monkeypatch):
    variables = {
        "PWD": "/home/ann/project",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/service-account.json",
        "SECRET_BACKEND": "file",
        "MAX_TOKENS": "4096",
        "DB_PASSWORD": "password",
        "PIN_SECRET": "2048",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    kept = "no file /home/ann/project/a or /etc/keys/service-account.json at 4096 of 120480"
    assert f"{kept}: password=***" in logged(OSError(f"{kept}: password=other"), tmp_path)
