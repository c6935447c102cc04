"""Which variables and files count as secrets."""

import json

import pytest

from jupyterlab_jobs.secrets.patterns import is_secret_file, looks_secret

# Put together here, so that no scanner takes this file for a leak.
HF = "hf_" + "aB3dE" * 7
PRIVATE_KEY = "-----BEGIN RSA PRIVATE" + " KEY-----\nMIIEow\n-----END RSA PRIVATE KEY-----\n"
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nMIIDdz\n-----END CERTIFICATE-----\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WANDB_API_KEY", "abcdef"),
        ("AWS_ACCESS_KEY_ID", "minioadmin"),
        ("PGPASSWORD", "hunter2"),
        ("DB_PASS", "123456"),
        ("MY_TOKEN", "plain"),
        ("API_KEY_PROD", "plain"),
        ("SLACK_WEBHOOK_URL", "https://example.org/a"),
        ("hf_token", "plain"),
        ("apiKey", "plain"),
        ("password", "two words"),
        ("token", "f00dfeed1234"),
        ("key", "0123456789abcdef0123456789abcdef"),
        ("DB_CONN", "Server=x;Password=y"),
        ("DB_CONN", "Pwd=abc;Server=x"),
        ("conn", "host=db user=me password=abc"),
        ("STORAGE", "AccountName=a;AccountKey=abc=="),
        ("url", "postgresql://me:p@ss@db/x"),
        ("url", "https://example.org/a?x=1&api_key=abc"),
        ("url", "https://example.org/a?X-Amz-Signature=abc"),
        ("header", "Authorization: Bearer abc"),
        ("x", HF),
        ("x", "sk-proj-" + "aB3dE" * 7),
        ("x", PRIVATE_KEY),
    ],
)
def test_secret_variables(name, value):
    assert looks_secret(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_TOKENS", "5000"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("HF_TOKEN_PATH", "/no/such"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("API_KEY", ""),
        ("SORT_KEY", "date"),
        ("eos_token", "end"),
        ("pad_token", "[PAD]"),
        ("token", "understanding"),
        ("sort_key", "name"),
        ("key", "model.layers.0.self_attn.q_proj.weight"),
        ("keyword", "abc"),
        ("author", "me"),
        ("url", "https://example.org:8080/a@b?key=name"),
        ("url", "ssh://git@example.org/a"),
        ("url", "https://me:${PASSWORD}@example.org"),
        ("model", "sk-learn-style-estimator-v2"),
        ("text", "Forgot your password? The bearer of bad news"),
    ],
)
def test_ordinary_variables(name, value):
    assert not looks_secret(name, value)


SECRET_FILES = {
    ".env": "A=1",
    ".env.local": "A=1",
    "prod.env": "DB_PASSWORD=hunter2",
    "data/.aws/credentials": "",
    "server.pem": PRIVATE_KEY,
    "both.pem": CERTIFICATE + PRIVATE_KEY,
    "master.key": "0123abcd",
    "deploy": PRIVATE_KEY,
    "project-1234.json": json.dumps({"type": "service_account", "private_key": PRIVATE_KEY}),
    "config.yaml": "db:\n  user: me\n  password: hunter2\n",
    "settings.json": '{"db": {"password": "hunter2"}}',
    "database.ini": "[db]\nurl = mysql://me:hunter2@db/x\n",
    "accessKeys.csv": "Access key ID,Secret access key\nAKIA" + "A1B2" * 4 + ",abc\n",
    "wandb_key.txt": "0123456789abcdef0123456789abcdef01234567\n",
    "secrets/db": "hunter2\n",
    "notes.txt": f"Mine is {HF}\n",
    "config.py": 'API_KEY = "abc123"\n',
    "env.sh": "export DB_PASSWORD=hunter2\n",
}
ORDINARY_FILES = {
    ".env.example": "API_KEY=your-key\nDB_PASSWORD=\n",
    "tokenizer.json": '{"unk_token": "[UNK]", "vocab": {"password": 20786, "secret": 3595}}',
    "tokenizer_config.json": '{"eos_token": "</s>", "pad_token": "pad", "use_auth_token": true}',
    "tokens.txt": "the\npassword\nsecret\n",
    "keys.csv": "key,value\na,1\n",
    "talk.key": "PK\3\4",
    "ca.pem": CERTIFICATE,
    ".ssh/id_rsa.pub": "ssh-rsa AAAA",
    "config.yaml": "password: ${oc.env:PASSWORD}\napi_key: null\nkey: loss\n# password: abc\n",
    "ner.json": '[{"token": "Paris", "key": "city"}]',
    "review.txt": "The secret: nobody knows the password: swordfish.",
    "secrets.py": 'import os\nTOKEN = os.environ["TOKEN"]\nf(\n  password=password)',
    "db.py": '"""Takes postgres://scott:tiger@host."""\nURL = f"x://{user}:{word}@{host}"\n',
    "names.py": 'SCORE_KEY = "score"\nAUTH_RESOURCE = "api"\nHEX_PAT = "[0-9a-f]"\n',
    "weights.bin": HF,
}


@pytest.mark.parametrize(("files", "is_secret"), [(SECRET_FILES, True), (ORDINARY_FILES, False)])
def test_files(tmp_path, files, is_secret):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [name for name in files if is_secret_file(tmp_path / name) != is_secret] == []
