import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from dispatcher.cli.json_schemas import config_schema, job_schema
from tests.support.system import ROOT


def validator(schema):
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(json.loads(json.dumps(schema)))


CONFIG, JOB = validator(config_schema()), validator(job_schema())


def examples():
    """The YAML that we ship or show."""
    texts = [path.read_text() for path in ROOT.glob("deploy/**/*.yaml")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        texts += re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    return list(map(yaml.safe_load, texts))


@pytest.mark.parametrize(
    ("schema", "sign"), [(CONFIG, {"pools", "listen"}), (JOB, {"command", "image"})]
)
def test_our_own_examples_meet_the_schemas(schema, sign):
    chosen = [each for each in examples() if sign & set(each[0] if type(each) is list else each)]
    assert len(chosen) >= 3
    for example in chosen:
        schema.validate(example)


@pytest.mark.parametrize(
    ("schema", "text", "valid"),
    [
        (JOB, "{command: [sleep, 1], array: 3, after: a, resources: {gpu: 1, memory: 2G}}", True),
        (JOB, "{image: a, deadline: 2h, replicas: 2, outputs: {path: a, url: 's3://b/c'}}", True),
        (JOB, "{command: echo hello}", False),
        (JOB, "{image: a, priority: -1}", False),
        (JOB, "{image: a, resources: {cpu: 1}}", False),
        (
            CONFIG,
            "{scheduling: {idle_timeout: auto}, pools: {p: {driver: local, allow_processes: on}}}",
            True,
        ),
        (CONFIG, "pools: {p: {driver: ec2, options: {region: a, subnets: one}}}", True),
        (CONFIG, "pools: {p: {driver: ec2, options: {regoin: a}}}", False),
        (CONFIG, "users: {a: {role: boss}}", False),
    ],
)
def test_the_schemas_take_short_forms_and_catch_mistakes(schema, text, valid):
    assert schema.is_valid(yaml.safe_load(text)) is valid
