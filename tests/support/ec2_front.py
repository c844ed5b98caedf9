"""Stands in front of moto, and adds what the real AWS has and moto lacks."""

import base64
import functools
import gzip
import http.client
import importlib.util
import json
import re
import threading
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support import iam_needs
from tests.support.ec2_capacity import Capacity, Refusal
from tests.support.iam import OPERATOR, Iam
from tests.support.loopback import Server

QUOTAS = {
    "L-1216C47A": ("standard", "on-demand", r"(?!dl|hpc|inf|mac|trn)[acdhimrtz]"),
    "L-34B43A08": ("standard", "spot", r"(?!dl|hpc|inf|mac|trn)[acdhimrtz]"),
    "L-DB2E81BA": ("g", "on-demand", "g|vt"),
    "L-3819A6DF": ("g", "spot", "g|vt"),
    "L-417A185B": ("p", "on-demand", "p"),
    "L-7212CCBC": ("p", "spot", "p[234]"),
    "L-C4BD4855": ("p5", "spot", "p5"),
    "L-6E869C2A": ("dl", "on-demand", "dl"),
    "L-85EED4F7": ("dl", "spot", "dl"),
    "L-74FC7D96": ("f", "on-demand", "f"),
    "L-88CF9481": ("f", "spot", "f"),
    "L-1945791B": ("inf", "on-demand", "inf"),
    "L-B5D1601B": ("inf", "spot", "inf"),
    "L-2C3B7624": ("trn", "on-demand", "trn"),
    "L-6B0D517C": ("trn", "spot", "trn"),
    "L-7295265B": ("x", "on-demand", "x"),
    "L-E3A00192": ("x", "spot", "x"),
    "L-F7808C92": ("hpc", "on-demand", "hpc"),
    "L-43DA4232": ("u", "on-demand", "u"),
}
"""From EC2's guide to instance type quotas: the group, the market, and how its types start."""
GP3_PRICES = {"VolumeUsage": 0.08, "VolumeP-IOPS": 0.005, "VolumeP-Throughput": 40.96}
"""By usage type, in us-east-1: a GiB, one IOPS and one GiB/s, each for a month."""
AMPLE_VCPUS = 10_000
INSTANCE_TOKENS = 1000
"""What the bucket by which EC2 throttles launches holds when it is full."""
_AS_EC2 = {
    "Authorization": "AWS4-HMAC-SHA256 Credential=operator/20250101/us-east-1/ec2/aws4_request, "
    "SignedHeaders=host, Signature=0",
    "Content-Type": "application/x-www-form-urlencoded",
}
"""The headers of what EC2 does by itself. moto reads only the service and the region."""
_THROTTLING = {"pricing": "ThrottlingException", "servicequotas": "TooManyRequestsException"}
_LOOKUPS = {
    "i": ("DescribeInstances", "InstanceId.1"),
    "vol": ("DescribeVolumes", "VolumeId.1"),
    "sg": ("DescribeSecurityGroups", "GroupId.1"),
}


def error(code, message="refused", status=400):
    """A reply in the form of EC2's errors."""
    fault = f"<Code>{code}</Code><Message>{escape(message)}</Message>"
    xml = f"<Response><Errors><Error>{fault}</Error></Errors><RequestID>1</RequestID></Response>"
    return status, xml.encode()


@functools.cache
def described_types():
    """moto's copy of DescribeInstanceTypes, by name."""
    moto = Path(importlib.util.find_spec("moto").origin).parent
    return json.loads(gzip.decompress((moto / "ec2/resources/instance_types.json.gz").read_bytes()))


class Ec2Front:
    def __init__(self, moto_url):
        self.calls = []
        """The parameters of each EC2 call."""
        self.intercept = lambda call: None
        """May return a reply, such as an `error`, in place of moto's."""
        self.alter = lambda call, body: body
        """Changes the body of an EC2 reply."""
        self.before_terminating = lambda instance_id: None
        """Stops whatever runs as the instance, since moto calls it terminated at once."""
        self.denied = set()
        """IAM actions, such as "ec2:RunInstances" or "pricing:GetProducts"."""
        self.iam = Iam()
        """The shipped policy, to which all but the `OPERATOR` are held."""
        self.spot_prices = {}
        """By type: a price for every zone, or prices by zone. Other types are not sold as spot."""
        self.prices = {}
        """By type, for the price list. Others cost 5 cents a vCPU and 50 a GPU."""
        self.gp3_prices = dict(GP3_PRICES)
        self.quotas = {}
        """vCPUs by group and market, as in {("g", "spot"): 0}. Launches are held to them.
        None is a quota that the account does not list."""
        self.throttled = Counter()
        """By action of another service than EC2: how many of the next calls are throttled."""
        self.capacity = Capacity(described_types)
        """The account's capacity reservations and placement groups."""
        self._moto = urlsplit(moto_url).netloc
        self._launches = {}
        self._state_reasons = {}
        self._lock = threading.Lock()
        self._server = Server(self._respond).start()
        self.url = self._server.url

    def close(self):
        self._server.stop()
        self.iam.check()

    def made(self, action):
        return [call for call in self.calls if call["Action"] == action]

    def shut_down(self, instance_id):
        """Does what EC2 does when the guest powers off, which depends on the launch."""
        with self._lock:
            attribute = "instanceInitiatedShutdownBehavior"
            reply = self._ask(
                _AS_EC2,
                Action="DescribeInstanceAttribute",
                InstanceId=instance_id,
                Attribute=attribute,
            )[1]
        behaviour = ElementTree.fromstring(reply).findtext(f"{{*}}{attribute}/{{*}}value")
        action = "TerminateInstances" if behaviour == "terminate" else "StopInstances"
        self.end(instance_id, "Client.InstanceInitiatedShutdown", action=action)

    def end(self, instance_id, code, message=None, action="TerminateInstances"):
        """Ends an instance with this `StateReason`. moto's own is always a user's request."""
        with self._lock:
            status, reply = self._ask(_AS_EC2, Action=action, **{"InstanceId.1": instance_id})
            assert status == 200, reply
            self._state_reasons[instance_id] = code, message or f"{code}: {code.partition('.')[2]}"

    def _with_state_reasons(self, listing):
        root = ElementTree.fromstring(listing)
        for each in root.iterfind(".//{*}instancesSet/{*}item"):
            if reason := self._state_reasons.get(each.findtext("{*}instanceId")):
                for name, text in zip(("code", "message"), reason, strict=True):
                    each.find(f"{{*}}stateReason/{{*}}{name}").text = text
        return ElementTree.tostring(root)

    def _respond(self, request):
        request.reply(*self._answer(dict(request.headers), request.body), {"Connection": "close"})

    def _answer(self, headers, body):
        region, service = re.search(r"/([^/]+)/([^/]+)/aws4_", headers["Authorization"]).groups()
        with self._lock:  # moto is not safe for several requests at once.
            if service == "ec2":
                call = dict(parse_qsl(body.decode(), keep_blank_values=True))
                status, reply = self._answer_ec2(headers, body, call, region)
                return status, self.alter(call, reply)
            target = headers.get("X-Amz-Target", "").rpartition(".")[2]
            request = json.loads(body) if target else dict(parse_qsl(body.decode()))
            action = f"{service}:{target or request['Action']}"
            needs = iam_needs.of_service(action, request, region)
            if (_is_held(headers) and self.iam.refusal(needs)) or action in self.denied:
                return _json(400, __type="AccessDeniedException", Message=_denial(action))
            if self.throttled[action]:
                self.throttled[action] -= 1
                return _json(400, __type=_THROTTLING[service], Message="Rate exceeded")
            if action == "pricing:GetProducts" and region == "us-east-1":
                return self._products(request)
            if action == "servicequotas:GetServiceQuota":
                return self._quota(request)
            return self._forward(headers, body)

    def _answer_ec2(self, headers, body, call, region):
        self.calls.append(call)
        if _is_held(headers):
            needs = iam_needs.of_ec2(call, region, functools.partial(self._tags, headers))
            if unmet := self.iam.refusal(needs):
                return error("UnauthorizedOperation", _denial(unmet.action), 403)
        if reply := self.intercept(call):
            return reply
        if (action := f"ec2:{call['Action']}") in self.denied:
            return error("UnauthorizedOperation", _denial(action), 403)
        try:
            if reply := self.capacity.answer(call, lambda: self._live(headers)):
                return 200, reply
            if call["Action"] == "RunInstances" and "DryRun" not in call:
                return self._launch(headers, call)
        except Refusal as refusal:
            return error(*refusal.args)
        if call["Action"] == "TerminateInstances" and "DryRun" not in call:
            return self._terminate(headers, call)
        if call["Action"] == "DescribeSpotPriceHistory":
            return self._spot_history(call, region)
        status, reply = self._forward(headers, body)
        if call["Action"] == "DescribeInstances" and status == 200 and self._state_reasons:
            reply = self._with_state_reasons(reply)
        return status, reply

    def _tags(self, headers, id):
        """IAM comes first, so a policy that asks for a tag refuses an id that does not exist."""
        if id.partition("-")[0] not in _LOOKUPS:
            return self.capacity.placement_groups.get(id)
        action, parameter = _LOOKUPS[id.partition("-")[0]]
        status, listing = self._ask(headers, Action=action, **{parameter: id})
        if status != 200:
            return None
        tags = ElementTree.fromstring(listing).iterfind(".//{*}tagSet/{*}item")
        return {tag.findtext("{*}key"): tag.findtext("{*}value") for tag in tags}

    def _launch(self, headers, call):
        """EC2 launches as many as it can, and once for each token. moto does neither."""
        if earlier := self._launches.get(call["ClientToken"]):
            return earlier[1] if earlier[0] == call else error("IdempotentParameterMismatch")
        if (
            len(call["ClientToken"]) > 64
            or not call["ClientToken"].isascii()
            or len(base64.b64decode(call.get("UserData", ""))) > 16 * 1024
        ):
            return error("InvalidParameterValue", "the token or the user data is too long")
        if mistake := _mistake_in(call):
            return error("InvalidParameterCombination", mistake)
        if int(call["MaxCount"]) > INSTANCE_TOKENS:
            return error("RequestResourceCountExceeded")
        market = call.get("InstanceMarketOptions.MarketType", "on-demand")
        room = self.capacity.room(call, lambda: self._live(headers))
        count = min(
            int(call["MaxCount"]), room or self._room(headers, call["InstanceType"], market)
        )
        if count < int(call["MinCount"]):
            return error(
                "MaxSpotInstanceCountExceeded" if market == "spot" else "VcpuLimitExceeded"
            )
        counts = {"MinCount": count, "MaxCount": count}
        reply = self._forward(headers, urlencode(self.capacity.for_moto(call) | counts).encode())
        if reply[0] == 200:
            made = ElementTree.fromstring(reply[1]).iterfind(".//{*}instancesSet/{*}item")
            self.capacity.launched(call, [each.findtext("{*}instanceId") for each in made])
            self._launches[call["ClientToken"]] = call, reply
        return reply

    def _room(self, headers, name, market):
        """How many more of a type its quota allows."""
        key = _quota_of(name, market)
        if key not in self.quotas:
            return AMPLE_VCPUS
        used = 0
        for each in self._instances(headers, terminated=False):
            kind = each.findtext("{*}instanceType")
            if _quota_of(kind, each.findtext("{*}instanceLifecycle") or "on-demand") == key:
                used += _vcpus(kind)
        return (self.quotas[key] - used) // _vcpus(name)

    def _terminate(self, headers, call):
        """EC2 lets an instance be terminated again. moto fails on its deleted interface."""
        gone = {
            each.findtext("{*}instanceId") for each in self._instances(headers, terminated=True)
        }
        ids = [id for key, id in call.items() if key.startswith("InstanceId.") and id not in gone]
        if not ids:
            return 200, b"<TerminateInstancesResponse><instancesSet/></TerminateInstancesResponse>"
        for id in ids:
            self.before_terminating(id)
        numbered = {f"InstanceId.{number}": id for number, id in enumerate(ids, 1)}
        return self._ask(headers, Action="TerminateInstances", **numbered)

    def _instances(self, headers, terminated):
        listing = self._ask(headers, Action="DescribeInstances", MaxResults=1000)[1]
        return [
            each
            for each in ElementTree.fromstring(listing).iterfind(".//{*}instancesSet/{*}item")
            if (each.findtext("{*}instanceState/{*}name") == "terminated") == terminated
        ]

    def _live(self, headers):
        return {e.findtext("{*}instanceId") for e in self._instances(headers, terminated=False)}

    def _ask(self, headers, **call):
        return self._forward(headers, urlencode({**call, "Version": "2016-11-15"}).encode())

    def _spot_history(self, call, region):
        """Each price is followed by an older and dearer one."""
        wanted = {value for key, value in call.items() if key.startswith("Filter.1.Value.")}
        items = [
            f"<item><instanceType>{name}</instanceType><spotPrice>{price * factor:f}</spotPrice>"
            f"<productDescription>Linux/UNIX</productDescription><timestamp>{time}</timestamp>"
            f"<availabilityZone>{zone}</availabilityZone></item>"
            for name, prices in self.spot_prices.items()
            if name in wanted or not wanted
            for zone, price in _by_zone(prices, region).items()
            for factor, time in ((1, "2025-01-02T00:00:00.000Z"), (2, "2025-01-01T00:00:00.000Z"))
        ]
        page, token = _page(items, call, 1000)
        xml = f"<spotPriceHistorySet>{''.join(page)}</spotPriceHistorySet>"
        root = "DescribeSpotPriceHistoryResponse"
        return 200, f"<{root}>{xml}<nextToken>{token}</nextToken></{root}>".encode()

    def _products(self, request):
        """Each type has its plain product, and dearer ones that differ in one attribute."""
        wanted = {each["Field"]: each["Value"] for each in request.get("Filters", ())}
        if wanted.get("volumeApiName") == "gp3":
            prefix = "" if wanted["regionCode"] == "us-east-1" else "USE2-"
            products = [
                _product({**wanted, "usagetype": f"{prefix}EBS:{usage}.gp3"}, price)
                for usage, price in self.gp3_prices.items()
            ]
            return _json(200, FormatVersion="aws_v1", PriceList=products)
        plain = {"operatingSystem": "Linux", "preInstalledSw": "NA", "tenancy": "Shared"}
        plain |= {"capacitystatus": "Used", "marketoption": "OnDemand"}
        plain["regionCode"] = wanted.get("regionCode", "us-east-1")
        variants = [(plain, 1), *(({**plain, key: "other"}, 3) for key in plain)]
        products = [
            ({"instanceType": name, **attributes}, self._price(name) * factor)
            for attributes, factor in variants
            if wanted.items() <= attributes.items()
            for name in described_types()
        ]
        page, token = _page(products, request, 100)
        more = {"NextToken": token} if token else {}
        return _json(200, FormatVersion="aws_v1", PriceList=[_product(*p) for p in page], **more)

    def _price(self, name):
        gpus = described_types()[name].get("GpuInfo", {}).get("Gpus", ())
        usual = 0.05 * _vcpus(name) + sum(0.5 * max(1, gpu.get("Count", 0)) for gpu in gpus)
        return self.prices.get(name, usual)

    def _quota(self, request):
        known = QUOTAS.get(request["QuotaCode"])
        vcpus = known and self.quotas.get(known[:2], AMPLE_VCPUS)
        if vcpus is None:
            return _json(400, __type="NoSuchResourceException", Message="no such quota")
        return _json(200, Quota={**request, "Value": float(vcpus), "Adjustable": True})

    def _forward(self, headers, body):
        connection = http.client.HTTPConnection(self._moto)
        try:
            connection.request("POST", "/", body, {**headers, "Content-Length": str(len(body))})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()


def _is_held(headers):
    return f"Credential={OPERATOR['aws_access_key_id']}/" not in headers["Authorization"]


def _json(status, **fields):
    return status, json.dumps(fields).encode()


def _denial(action):
    return f"User: arn:aws:iam::123456789012:user/test is not authorized to perform: {action}"


def _mistake_in(launch):
    """gp3's limits, as the API's model and the guide to EBS give them, and who has credits."""
    size, iops, throughput = (
        int(launch.get(f"BlockDeviceMapping.1.Ebs.{key}", default))
        for key, default in (("VolumeSize", 8), ("Iops", 3000), ("Throughput", 125))
    )
    if not 3000 <= iops <= max(3000, min(80_000, 500 * size)):
        return f"{iops} IOPS on {size} GiB"
    if not 125 <= throughput <= min(2000, iops / 4):
        return f"{throughput} MiB/s with {iops} IOPS"
    burstable = (
        described_types().get(launch["InstanceType"], {}).get("BurstablePerformanceSupported")
    )
    if "CreditSpecification.CpuCredits" in launch and not burstable:
        return f"{launch['InstanceType']} has no CPU credits"
    return None


def _quota_of(name, market):
    quotas = (quota for quota in QUOTAS.values() if quota[1] == market and re.match(quota[2], name))
    return next(quotas, (name, market))[:2]


def _vcpus(name):
    return described_types()[name]["VCpuInfo"]["DefaultVCpus"]


def _by_zone(prices, region):
    return prices if isinstance(prices, dict) else {region + zone: prices for zone in "abcdef"}


def _page(items, request, largest):
    start = int(request.get("NextToken", 0))
    end = start + min(largest, int(request.get("MaxResults", largest)))
    return items[start:end], str(end) if end < len(items) else ""


def _product(attributes, price):
    dimension = {"unit": "Hrs", "pricePerUnit": {"USD": f"{price:.10f}"}}
    term = {"sku": "SKU", "priceDimensions": {"SKU.TERM.RATE": dimension}}
    product = {"sku": "SKU", "attributes": attributes}
    terms = {"OnDemand": {"SKU.TERM": term}}
    return json.dumps({"serviceCode": "AmazonEC2", "product": product, "terms": terms})
