"""Importing this makes all of boto3's sessions share one reading of AWS's API models.

Each would otherwise parse them again, which is most of what a test of EC2 takes.
"""

import botocore.loaders
import botocore.session

_LOADER = botocore.loaders.create_loader()
botocore.session.create_loader = lambda _: _LOADER

for _service in ("ec2", "ssm", "sts", "s3", "pricing", "service-quotas"):
    for _model in ("service-2", "endpoint-rule-set-1"):
        _LOADER.load_service_model(_service, _model, api_version=None)
_LOADER.load_data_with_path("endpoints")
