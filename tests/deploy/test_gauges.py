"""The metrics that exist for the alerts' sake, in the faults that they are for."""

import threading

from tests.support.daemon import THIS_MACHINE
from tests.support.system import until


def test_a_refused_termination_and_a_refused_listing_show_until_they_work(aws, serve):
    types = {"m5.large": {"cpus": 2, "memory": "8GiB", "price": 0.1}}
    daemon = serve(aws.config(types, min_workers=1, max_workers=1))

    def gauges():
        return daemon.metric("longest_termination_seconds") > 0, daemon.metric("pool_failing")

    (worker,) = until(lambda: [each for each in daemon.client.workers() if each["instance"]])
    assert gauges() == (False, 0)
    aws.front.denied = {"ec2:TerminateInstances", "ec2:DescribeInstances"}
    assert daemon.cli("workers", "terminate", worker["id"]).returncode == 0
    until(lambda: gauges() == (True, 1))
    aws.front.denied = set()
    daemon.reload()  # Or the next listing would be ten seconds away.
    until(lambda: gauges() == (False, 0))


def test_an_attempt_counts_as_preparing_until_its_input_has_come(bucket, serve):
    bucket.put("reads", b"ACGT")
    let_through = threading.Event()
    bucket.intercept = lambda call: call.presigned and not let_through.wait(90)
    daemon = serve({**THIS_MACHINE, "storage": {"s3": bucket.settings}})

    inputs = [{"url": f"{bucket.url}/reads", "path": "reads"}]
    id = daemon.submit("cat reads; sleep 1000", inputs=inputs)
    until(lambda: any(call.presigned for call in bucket.calls))
    assert daemon.metric("longest_preparation_seconds", pool="here") > 0
    let_through.set()
    daemon.printed(id, "ACGT")
    until(lambda: daemon.metric("longest_preparation_seconds", pool="here") == 0)
