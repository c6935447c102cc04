"""Which parts of a command or a cell are kept out of the stored spec, and restored for the job."""

import shlex

import pytest

from jupyterlab_jobs.capture.inputs.secrets import SecretRedactor
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.software import PackageIndex, Software
from jupyterlab_jobs.model.spec import Cell, JobSpec, Placement
from jupyterlab_jobs.model.sweep import Sweep
from jupyterlab_jobs.runner.output.masking import Masker
from jupyterlab_jobs.secrets.placeholders import reveal_secrets
from jupyterlab_jobs.secrets.scan import mask_cell
from jupyterlab_jobs.storage.records import to_json


def found_in(**work):
    spec, values = JobSpec("name", "/", **work), {}
    hidden = SecretRedactor(values).redact_spec(spec)
    assert "hunter2" not in str(to_json(hidden))
    back = reveal_secrets(hidden, values)
    assert (back.command, back.cell) == (spec.command, spec.cell)
    return list(values.values())


@pytest.mark.parametrize(
    "line",
    [
        "train --token hunter2",
        "train --hf-token=hunter2 --lr 1",
        "train --db_password 'hunter2'",
        "train +logger.api_key=hunter2",
        "env WANDB_API_KEY=hunter2 train",
        "docker run -e DB_PASSWORD=hunter2 image",
        "curl -H 'Authorization: Bearer hunter2' url",
        'curl --header "X-Api-Key: hunter2" url',
        "curl -s -u me:hunter2 url",
        """curl -d '{"password": "hunter2"}' url""",
        "git clone https://me:hunter2@example.org/a",
        "wget 'https://example.org/a?access_token=hunter2&b=1'",
        "mysql -u me -phunter2 db",
        "wandb login hunter2",
        """python -c 'login(password="hunter2")'""",
    ],
)
def test_a_secret_is_found_in_a_command_a_script_and_a_cell(line):
    assert found_in(command=shlex.split(line)) == ["hunter2"]
    assert found_in(command=["sh", "-c", f"cd a && {line}; true"]) == ["hunter2"]
    assert found_in(cell=Cell(f"a = 1\n!{line}", "", "", "")) == ["hunter2"]


@pytest.mark.parametrize(
    "source",
    [
        "connect(user='me', password='hunter2')",
        "os.environ['WANDB_API_KEY'] = 'hunter2'",
        "os.environ.setdefault('MY_TOKEN', 'hunter2')",
        "API_KEY: str = 'hunter2'",
        "headers = {'Authorization': 'Bearer hunter2'}",
        "%env MY_TOKEN hunter2",
        "%%bash\nexport MY_TOKEN=hunter2",
    ],
)
def test_a_secret_is_found_in_code(source):
    assert found_in(cell=Cell(source, "", "", "")) == ["hunter2"]


def test_ordinary_commands_and_code_are_left_alone():
    for line in (
        "train --max_tokens 5000 --eos_token end --initializer_token toy --sort-key date",
        "train --use_auth_token --lr 1 --password-file a.txt",
        """sh -c 'train --token "$MY_TOKEN" --password=${PASSWORD} --api-key $(cat a)'""",
        "python -c 'connect(password=getpass()); password = word'",
    ):
        assert found_in(command=shlex.split(line)) == []
    source = "password = getpass()\nf(key='loss', token='the', api_key=os.environ['API_KEY'])"
    assert found_in(cell=Cell(source, "", "", "")) == []


def test_a_password_with_escapes_is_hidden_as_it_is_written():
    assert "a hunter2" in found_in(command=["sh", "-c", "train --password a' 'hunter2"])


def test_passwords_of_packages_and_indexes():
    software = Software(
        ["a @ https://me:hunter2@x/a.whl"], index=PackageIndex("https://me:hunter2@x")
    )
    values = {}
    hidden = SecretRedactor(values).redact_spec(
        JobSpec("name", "/", command=["a"], software=software)
    )
    assert hidden.software.pip == ["a @ https://me:${JOB_SECRET_1}@x/a.whl"]
    assert hidden.software.index.url == "https://me:<secret.JOB_SECRET_1>@x"
    assert values == {"JOB_SECRET_1": "hunter2"}


def test_swept_values_that_are_not_drawn_are_hidden_too():
    sweep = Sweep({"api_key": ["first"]}, [[0]], ["api_key=['first', 'hunter2', keys['name']]"])
    assert found_in(command=["a"], sweep=sweep) == ["first", "hunter2"]


def test_a_backends_option_with_a_secret_is_refused():
    with pytest.raises(InputError, match="--option comment holds a secret"):
        found_in(command=["a"], placement=Placement(options={"comment": "x://me:hunter2@y"}))


def test_an_earlier_cell_keeps_its_code_and_loses_its_secrets():
    source = "password = '1234'\n%env MY_TOKEN=abc\ndef f():\n    return 1234\n"
    masked = "password = '********'\n%env MY_TOKEN=********\ndef f():\n    return 1234\n"
    assert mask_cell(source) == masked


def test_a_message_hides_secrets_that_nobody_named():
    masker = Masker([], {"MY_TOKEN": "inherited", "USER": "me"}, None)
    said = masker.message("me cannot use inherited at Server=x;Password=hunter2")
    assert said == "me cannot use ******** at Server=x;Password=********"


def test_a_short_secret_is_masked_only_as_a_word():
    masker = Masker(["abc"])
    assert masker.stream("out", b"abc, abcd, =abc\n") == b"********, abcd, =********\n"
