"""Through boto3 against moto. Nothing here dials an instance."""

import base64

import pytest

from drivers.contract import (
    CLUSTER_TAG,
    POOL_TAG,
    BadConfiguration,
    GpuListing,
    InstanceState,
    InstanceType,
    Launch,
    NoCapacity,
    PoolContext,
    QuotaExceeded,
    RetryLater,
)
from drivers.ec2 import images
from drivers.ec2.driver import Ec2Driver, quota_group
from drivers.ec2.options import Ec2Options
from tests.support.ec2_front import error
from tests.support.system import free_port

M5 = InstanceType(name="m5.large", cpus=2, memory=2**33, price=0.1, disk=100 * 2**30)
M6G = InstanceType(name="m6g.large", cpus=2, memory=2**33, price=0.1, arch="arm64")
G5 = InstanceType(name="g5.xlarge", cpus=4, memory=2**34, price=1, gpu=GpuListing(count=1))
G5G = InstanceType(name="g5g.xlarge", cpus=4, memory=2**33, price=1, gpu=G5.gpu, arch="arm64")


@pytest.fixture
def make_driver(aws, tmp_path):
    def make(types=(M5,), cluster="lab", **options):
        context = PoolContext(cluster=cluster, pool="p", directory=tmp_path, instance_types=types)
        return Ec2Driver(
            Ec2Options(**{"region": "us-east-1", "endpoint_url": aws.url, **options}), context
        )

    return make


def launch(driver, count=1, cluster="lab", listed=M5):
    tags = {CLUSTER_TAG: cluster, POOL_TAG: "p"}
    offer = driver.offers([listed])[0]
    return driver.launch(
        Launch(
            token=cluster,
            offer=offer,
            count=count,
            tags=tags,
            disk=M5.disk,
            boot_script="#!/bin/sh",
        )
    )


def ssh_rules(aws):
    ours = [{"Name": f"tag:{CLUSTER_TAG}", "Values": ["lab"]}]
    (group,) = aws.ec2.describe_security_groups(Filters=ours)["SecurityGroups"]
    return {(r["FromPort"], s["CidrIp"]) for r in group["IpPermissions"] for s in r["IpRanges"]}


def test_a_stock_image_is_found_for_each_architecture_with_and_without_gpus(
    aws, make_driver, monkeypatch
):
    # moto lacks the Deep Learning images' parameters, so one of its arm64 images stands in.
    arm = aws.parameter("/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-arm64")
    aws.ssm.put_parameter(Name="/deep-learning", Value=arm, Type="String")
    monkeypatch.setitem(images.STOCK_IMAGES, ("arm64", True), "/deep-learning")

    offers = make_driver([M5, M6G, G5, G5G]).offers([M5, M6G, G5, G5G])

    def name(listed):
        (id,) = {offer.image for offer in offers if offer.instance_type == listed}
        return aws.ec2.describe_images(ImageIds=[id])["Images"][0]["Name"]

    assert name(M5).startswith("al2023-ami-ecs-hvm") and name(M5).endswith("x86_64")
    assert name(M6G).startswith("al2023-ami-ecs-hvm") and name(M6G).endswith("arm64")
    assert name(G5).startswith("al2023-ami-ecs-gpu") and "x86_64" in name(G5)
    assert name(G5G).endswith("arm64") and name(G5G) != name(M6G)


def test_with_only_a_region_instances_are_launched_tagged_and_locked_down(aws, make_driver):
    launched = launch(make_driver(tags={"grant": "r01"}), count=2)

    described = aws.instances()
    assert len(launched) == len(described) == 2
    for instance in described:
        id, tags = instance["InstanceId"], {t["Key"]: t["Value"] for t in instance["Tags"]}
        assert tags == {CLUSTER_TAG: "lab", POOL_TAG: "p", "grant": "r01", "Name": "lab-p"}
        assert instance["ClientToken"] == "lab"
        assert instance["MetadataOptions"]["HttpTokens"] == "required"
        assert instance["MetadataOptions"]["HttpPutResponseHopLimit"] == 1
        assert aws.attribute(id, "instanceInitiatedShutdownBehavior") == "terminate"
        assert base64.b64decode(aws.attribute(id, "userData")) == b"#!/bin/sh"
        (root,) = instance["BlockDeviceMappings"]
        assert root["Ebs"]["DeleteOnTermination"]
        (volume,) = aws.ec2.describe_volumes(VolumeIds=[root["Ebs"]["VolumeId"]])["Volumes"]
        assert volume["Size"] == 15 + 105  # The image's own size, and the listed disk.
    assert {each.endpoint.host for each in launched} == {i["PublicIpAddress"] for i in described}


def test_its_security_group_is_made_once_and_follows_ssh_from(aws, make_driver):
    make_driver().offers([M5])
    assert ssh_rules(aws) == {(22, "0.0.0.0/0")}
    make_driver(ssh_from="203.0.113.7", ssh_port=2222).offers([M5])
    assert ssh_rules(aws) == {(2222, "203.0.113.7/32")}


def test_in_named_subnets_ssh_is_open_to_the_vpc_alone(aws, make_driver):
    (instance,) = launch(make_driver(subnets=[aws.loopback_subnet()]))
    assert ssh_rules(aws) == {(22, "127.10.0.0/16")}
    assert instance.endpoint.host.startswith("127.10.")


def test_it_lists_tags_and_terminates_its_own_clusters_instances(make_driver):
    ours, theirs = make_driver(), make_driver(cluster="other")
    first, second = launch(ours, count=2)
    launch(theirs, cluster="other")

    ours.tag(second.id, {"note": "kept"})
    ours.terminate(["i-00000000000000000", first.id])

    listed = {each.id: (each.state, each.tags.get("note")) for each in ours.instances()}
    assert listed == {
        first.id: (InstanceState.TERMINATED, None),
        second.id: (InstanceState.RUNNING, "kept"),
    }
    assert [each.state for each in theirs.instances()] == [InstanceState.RUNNING]


def test_mistakes_that_only_the_cloud_can_find_are_named(aws, make_driver, monkeypatch):
    with pytest.raises(BadConfiguration, match=r"image ami-00000000: .*InvalidAMIID"):
        make_driver(image="ami-00000000").offers([M5])
    with pytest.raises(BadConfiguration, match=r"m6g.large is arm64, but image .* is amd64"):
        make_driver([M6G], image=images.STOCK_IMAGES["amd64", False]).offers([M6G])
    with pytest.raises(BadConfiguration, match=r"m5.lrage"):
        launch(make_driver(), listed=InstanceType(name="m5.lrage", cpus=2, memory=2**33, price=1))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(BadConfiguration, match="no AWS credentials"):
        make_driver().instances()


@pytest.mark.parametrize(
    ("code", "status", "kind"),
    [
        ("RequestLimitExceeded", 503, RetryLater),
        ("InternalError", 500, RetryLater),
        ("InsufficientInstanceCapacity", 500, NoCapacity),
        ("VcpuLimitExceeded", 400, QuotaExceeded),
        ("UnauthorizedOperation", 403, BadConfiguration),
    ],
)
def test_an_error_reply_is_classified_and_not_retried_by_the_sdk(
    aws, make_driver, code, status, kind
):
    aws.front.intercept = lambda call: (
        call["Action"] == "RunInstances" and error(code, status=status)
    )
    with pytest.raises(kind, match=code):
        launch(make_driver())
    assert len(aws.front.made("RunInstances")) == 1


def test_no_answer_is_a_reason_to_retry(make_driver):
    with pytest.raises(RetryLater):
        make_driver(endpoint_url=f"http://127.0.0.1:{free_port()}").instances()


def test_quota_groups_go_by_whole_prefixes():
    groups = {"m5": "standard", "im4gn": "standard", "inf2": "inf", "trn1": "trn"}
    groups |= {"g6e": "g", "gr6": "g", "vt1": "g", "p5": "p"}
    assert {family: quota_group(f"{family}.xlarge") for family in groups} == groups
