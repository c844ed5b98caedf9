import shutil

import asyncssh
import pytest

from tests.support.daemon import cli, users
from tests.support.system import ROOT

EXAMPLES = sorted((ROOT / "deploy/configs").iterdir())


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_check_config_beside_the_files_that_it_names(
    example, certificate, tmp_path
):
    users(tmp_path, admin={}, ann={})
    tls = certificate("head")
    shutil.move(tls["cert_file"], tmp_path / "cert.pem")
    shutil.move(tls["key_file"], tmp_path / "key.pem")
    asyncssh.generate_private_key("ssh-ed25519").write_private_key(tmp_path / "lab_ed25519")

    done = cli("check-config", "--config", shutil.copy(example, tmp_path))

    assert (done.returncode, done.stderr) == (0, "")
