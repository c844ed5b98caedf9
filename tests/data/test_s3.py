import pytest

from dispatcher.config.data import AwsAccess
from dispatcher.data import s3
from dispatcher.model.places import parse_url


@pytest.mark.parametrize(
    ("bucket", "endpoint", "start"),
    [
        ("lab", None, "https://lab.s3.af-south-1.amazonaws.com/key?"),
        ("l.a.b", None, "https://s3.af-south-1.amazonaws.com/l.a.b/key?"),
        ("lab", "http://store.example:9000", "http://store.example:9000/lab/key?"),
    ],
)
def test_a_url_is_signed_for_the_buckets_own_region(monkeypatch, bucket, endpoint, start):
    """Signing sends nothing."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setattr(s3, "region_of", lambda client, bucket: "af-south-1")
    store = s3.S3(AwsAccess(region="us-east-1", endpoint_url=endpoint))

    request = store.reading(parse_url(f"s3://{bucket}/key"), '"etag"')

    assert request["url"].startswith(start) and "af-south-1%2Fs3%2Faws4_request" in request["url"]
    assert request["headers"] == {"If-Match": '"etag"'}
