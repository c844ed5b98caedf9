"""The cloud driver that docs/reference/drivers.md shows, exactly as it stands there."""

import json
import os
import re
import subprocess

from drivers.ec2.images import STOCK_IMAGES
from tests.support.cloud import REGION
from tests.support.daemon import DISPATCHER
from tests.support.iam import OPERATOR
from tests.support.machine import METADATA_ADDRESSES
from tests.support.system import ROOT


def test_it_passes_cloud_test(cloud, tmp_path):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/drivers.md").read_text(), re.S
    )
    (source,) = (block for block in blocks if "class TinyCloudDriver" in block)
    package = tmp_path / "site/tiny-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[dispatcher.drivers]\ntiny = tiny:TinyCloudDriver\n")
    (package.parent / "tiny.py").write_text(source)
    aws = cloud.aws
    options = {"region": REGION, "image": aws.parameter(STOCK_IMAGES["amd64", False])}
    options |= {"subnet": aws.loopback_subnet(), "ssh_port": aws.ssh_port}
    options |= {"metadata_address": METADATA_ADDRESSES[0]}
    types = {"m5.large": {"cpus": 2, "memory": "8GiB", "price": 0.1}}
    pool = {"driver": "tiny", "options": options, "instance_types": types}
    config = tmp_path / "config"
    config.write_text(json.dumps({"cluster": "lab", "pools": {"p": pool}}))
    env = {"PYTHONPATH": str(package.parent), "AWS_ENDPOINT_URL": aws.url}
    env |= {name.upper(): value for name, value in OPERATOR.items()}

    command = [*DISPATCHER, "cloud-test", f"--config={config}"]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, check=False
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "job: one ran, on Linux" in done.stdout
    assert aws.states() == ["terminated"]
