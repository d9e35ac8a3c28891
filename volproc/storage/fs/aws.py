"""The S3 server and region that are set up for the AWS command, of which tensorstore knows nothing."""

from __future__ import annotations

import configparser
import os

from volproc.errors import InputError


def endpoint() -> str | None:
    """Return the S3 server that the environment or the profile names, or None for Amazon's own."""
    url = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not url:
        config = _read("AWS_CONFIG_FILE", "~/.aws/config")
        profile = _profile(config)
        # A profile may refer to a section that has indented settings for each service.
        services = config.get(f"services {profile.get('services')}", {})
        url = _nested_settings(services.get("s3", "")).get("endpoint_url") or profile.get("endpoint_url")
    return url.rstrip("/") if url else None


def region() -> str:
    """Return the region for which requests to the `endpoint` are signed."""
    named = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return named or _profile(_read("AWS_CONFIG_FILE", "~/.aws/config")).get("region") or "us-east-1"


def is_anonymous() -> bool:
    """Return whether the environment asks for requests without credentials."""
    return os.environ.get("AWS_NO_SIGN_REQUEST", "").lower() in ("1", "yes", "true")


def _profile(config: dict[str, dict[str, str]]) -> dict[str, str]:
    """Return the settings of the chosen profile. Those beside its credentials win over those in `config`."""
    name = os.environ.get("AWS_PROFILE") or "default"
    credentials = _read("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    sections = [config.get(f"profile {name}"), credentials.get(name)]
    if name == "default":
        sections.insert(0, config.get(name, {}))
    if all(section is None for section in sections):
        raise InputError(f"AWS_PROFILE is {name!r}, but the AWS config and credentials have no such profile")
    return {key: value for section in sections for key, value in (section or {}).items()}


def _read(variable: str, default_path: str) -> dict[str, dict[str, str]]:
    """Return the sections of one of AWS's files, which may be missing."""
    path = os.path.expanduser(os.environ.get(variable) or default_path)
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):  # its text may quote a secret key
        raise InputError(f"{path} is not a valid AWS configuration; `aws configure list` shows why") from None
    return {" ".join(name.replace('"', "").split()): dict(parser[name]) for name in parser.sections()}


def _nested_settings(text: str) -> dict[str, str]:
    pairs = [line.partition("=") for line in text.splitlines()]
    return {key.strip(): value.strip() for key, _, value in pairs}
