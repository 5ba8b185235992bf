"""Where a bucket's credentials come from: obstore's own variables if any is set, and else the cloud's library."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any

from relume.errors import _missing_extra


class Credentials:
    """One cloud's credentials. Making it reads only the environment and local files. obstore calls it for tokens."""

    prefix: str
    """Of the cloud's environment variables."""
    advice: str
    _explicit: str
    """Matches the variables with which obstore needs no help."""

    def __init__(self) -> None:
        given = (name for name, value in os.environ.items() if value.lower() not in ("", "0", "false", "no", "off"))
        self.is_needed = not any(re.fullmatch(self._explicit, name) for name in given)
        self.config: dict[str, str] = {}
        """Settings for obstore that its variables do not give."""
        self._provider: Callable[[], Any] | None = None

    def _find(self) -> Any:
        """obstore's provider for this cloud. It may ask a metadata service, as briefly as the library does."""
        raise NotImplementedError

    def __call__(self) -> Any:
        provider = self._provider = self._provider or self._find()
        return provider()

    def check(self) -> None:
        """Raise the library's error if it finds none."""
        if self.is_needed and self._provider is None:
            self()

    def forget(self) -> None:
        """Look again next time, as the user may have logged in anew."""
        self._provider = None


class _Amazon(Credentials):
    """Credentials for S3, through botocore."""

    prefix = "AWS"
    advice = (
        "Set AWS_PROFILE to a profile in ~/.aws, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; "
        "for a public bucket, set AWS_SKIP_SIGNATURE=true"
    )
    _explicit = "AWS_(ACCESS_KEY_ID|SKIP_SIGNATURE)"

    def __init__(self) -> None:
        super().__init__()
        session = self._session()
        if not os.environ.get("AWS_REGION") and (region := session.get_config_variable("region")):
            self.config["region"] = region
        is_given = any(os.environ.get(f"AWS_ENDPOINT{each}") for each in ("", "_URL", "_URL_S3"))
        if not is_given and not session.get_config_variable("ignore_configured_endpoint_urls"):
            endpoints = _library("botocore.configprovider").ConfiguredEndpointProvider
            if endpoint := endpoints(session.full_config, session.get_scoped_config(), "s3").provide():
                self.config["endpoint"] = endpoint

    def _session(self) -> Any:
        session = _library("botocore.session").Session()
        if address := os.environ.get("AWS_METADATA_ENDPOINT"):  # obstore's name for it
            session.set_config_variable("ec2_metadata_service_endpoint", address)
        return session

    def _find(self) -> Any:
        # botocore renews credentials that have under ten minutes left, so they may be trusted for no longer.
        return _library("obstore.auth.boto3").Boto3CredentialProvider(self._session(), ttl=timedelta(minutes=9))


class _Google(Credentials):
    """Credentials for Google Cloud Storage, through google-auth."""

    prefix = "GOOGLE"
    advice = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
    _explicit = "(GOOGLE_)?SERVICE_ACCOUNT(_PATH|_KEY)?|GOOGLE_(BEARER_TOKEN|SKIP_SIGNATURE)"

    def _find(self) -> Any:
        found, _ = _library("google.auth").default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
        return _library("obstore.auth.google").GoogleCredentialProvider(found)


class _Azure(Credentials):
    """Credentials for Azure, through azure-identity."""

    prefix = "AZURE"
    advice = "Run `az login`, or set AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN"
    _explicit = (
        r"AZURE_(STORAGE_)?((ACCOUNT|ACCESS|MASTER|SAS)_KEY|(SAS_|FABRIC_SESSION_)?TOKEN|CLIENT_SECRET|CREDENTIAL_TYPE"
        r"|USE_(EMULATOR|AZURE_CLI)|SKIP_SIGNATURE|MSI_\w+|IDENTITY_ENDPOINT|OBJECT_ID|FEDERATED_TOKEN_FILE)"
        "|AZURE_STORAGE_CLIENT_ID"
    )

    def _find(self) -> Any:
        return _library("obstore.auth.azure").AzureCredentialProvider()


BY_SCHEME: dict[str, type[Credentials]] = {"s3": _Amazon, "gs": _Google, "az": _Azure}


def _library(name: str) -> Any:
    """Each takes long to import, and a job needs one at most."""
    try:
        return import_module(name)
    except ImportError as error:
        raise _missing_extra("cloud", "Finding a bucket's credentials") from error
