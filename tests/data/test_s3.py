import pytest
from botocore.exceptions import CredentialRetrievalError

from dispatcher.config.data import AwsAccess
from dispatcher.data import aws, s3
from dispatcher.data.contract import Transient
from dispatcher.model.places import parse_url
from tests.support.counterpart import Server
from tests.support.s3 import refusal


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


def test_a_buckets_region_is_asked_for_until_the_store_has_answered():
    replies = [(400, {}), (404, {}), (403, {"x-amz-bucket-region": "af-south-1"})]

    def respond(request):
        status, headers = replies.pop(0)
        request.reply(status, headers=headers)

    with (server := Server(respond)):
        store = s3.S3(AwsAccess(region="us-east-1", endpoint_url=server.url))
        urls = [store.reading(parse_url("s3://lab/key"), '"etag"')["url"] for _ in range(4)]

    assert ["af-south-1" in url for url in urls] == [False, False, True, True]


def test_a_part_goes_with_its_digest_and_may_be_sent_again_if_it_was_damaged(bucket):
    store, place = s3.S3(AwsAccess(**bucket.settings)), parse_url(f"{bucket.url}/key")
    handle = store.stage(place, "0" * 64)
    bucket.intercept = lambda call: refusal(400, "BadDigest")
    with pytest.raises(Transient, match="BadDigest"):
        store.write(place, handle, 4, 1, b"data")

    bucket.intercept = lambda call: None
    store.write(place, handle, 4, 1, b"data")
    store.publish(place, handle, 4, "0" * 64)
    assert bucket.get("key") == b"data"


def test_credentials_that_could_not_be_renewed_do_not_fail_a_transfer_at_once():
    with pytest.raises(Transient, match="iam-role"), aws.about("s3://lab/key"):
        raise CredentialRetrievalError(provider="iam-role", error_msg="no answer")
