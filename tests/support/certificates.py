import pytest

from tests.support.system import need, sh


@pytest.fixture
def certificate(tmp_path):
    """Makes one for loopback that signs itself, and returns it as the config's `tls`."""

    def make(name):
        cert, key = str(tmp_path / f"{name}.crt"), str(tmp_path / f"{name}.key")
        kind = "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"
        names = "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"
        sh(need("openssl"), "req", *kind, *names, "-out", cert, "-keyout", key)
        return {"cert_file": cert, "key_file": key}

    return make
