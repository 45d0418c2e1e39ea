"""What a store's exceptions mean: a mistake, a fault that may pass, or one that will not."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from ratchet.errors import InputError, RatchetError, TransientError, first_line

_FULL = (errno.ENOSPC, errno.EDQUOT)
_MAY_PASS = {
    *("RequestTimeout", "IncompleteBody", "ClientDisconnect", "BadDigest", "XAmzContentSHA256Mismatch"),  # broken off
    *("RequestTimeTooSkewed", "ExpiredRequest"),  # signed too long ago, as by a job that was suspended
    *("Throttling", "ThrottlingException", "KMS.ThrottlingException"),
}
"""S3 and R2 send these with status 400 or 403."""
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_UNKNOWN = ("InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch", "Unauthorized")
"""The keys are wrong, or have been replaced, or the server forgets them when they expire."""


class CredentialsRefused(InputError):
    def __init__(self, message: str, state: Literal["missing", "expired", "unknown"] = "unknown") -> None:
        super().__init__(message)
        self.state = state


def is_absence(error: BaseException) -> bool:
    """Whether an object is not there. s3fs raises the same for a missing bucket, and for a gateway's bare 404."""
    is_not_found = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    return is_not_found and s3_code(error) in (None, "NoSuchKey")


@contextmanager
def unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_absence(error):
            raise


@contextmanager
def explaining_disk(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " Make room, as with `ratchet prune`, and run the same command again." if error.errno in _FULL else ""
        raise RatchetError(f"Cannot use the store {url}: {first_line(error)}.{advice}") from error


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """A download that does not fit is no fault of the store."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise RatchetError(
            f"The disk is full ({error.strerror}) where {path} is to go. Make room, or set TMPDIR to a folder on a "
            "larger disk, and run the same command again."
        ) from error


@contextmanager
def explaining_s3(url: str) -> Iterator[None]:
    import aiohttp
    from botocore import exceptions as aws
    from botocore.parsers import ResponseParserError

    try:
        with _explaining_credentials(url), _without_refused_abort():
            yield
    # A body that breaks off raises aiohttp's own error, and a gateway's page of HTML the parser's.
    except (OSError, ValueError, aws.BotoCoreError, aws.ClientError, aiohttp.ClientError, ResponseParserError) as error:
        if s3_code(error) == "NoSuchUpload":  # the server has restarted, or its reply to the last step was lost
            raise TransientError(f"The store {url} has lost track of an upload.") from error
        if s3_code(error) == "NoSuchBucket" or isinstance(error, aws.ParamValidationError):
            raise InputError(f"The bucket of {url} does not exist. Create it, or correct --store.") from None
        if is_absence(error):  # of a file to upload
            raise RatchetError(f"Cannot write to the store {url}: {first_line(error)}.") from error
        if isinstance(error, PermissionError) and s3_code(error) not in _MAY_PASS:
            raise InputError(_refused_access(url, error)) from None
        if _is_refusal(error):
            raise RatchetError(f"The store {url} refuses a request: {first_line(error)}.") from error
        raise TransientError(
            f"Cannot reach the store {url}: {first_line(error)}. Check the network and AWS_ENDPOINT_URL."
        ) from error


@contextmanager
def _explaining_credentials(url: str) -> Iterator[None]:
    from botocore import exceptions as aws

    expired = (
        f"The credentials for {url} have expired. Renew them. A run picks up new ones from a credentials file or a "
        "profile, but not from variables or a block."
    )
    try:
        yield
    except (aws.NoCredentialsError, aws.PartialCredentialsError, aws.ProfileNotFound, aws.ConfigParseError) as error:
        raise CredentialsRefused(
            f"There are no credentials for {url}: {first_line(error)}. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
            "missing",
        ) from None
    except (aws.CredentialRetrievalError, aws.TokenRetrievalError, aws.SSOError) as error:
        raise CredentialsRefused(f"Cannot get credentials for {url}: {first_line(error)}.", "expired") from None
    except RuntimeError as error:  # botocore has no class for credentials that say themselves that they are too old
        if "credentials are still expired" not in str(error):
            raise
        raise CredentialsRefused(expired, "expired") from None
    except (OSError, aws.ClientError) as error:
        if s3_code(error) in _EXPIRED:
            raise CredentialsRefused(expired, "expired") from None
        if s3_code(error) in _UNKNOWN:
            raise CredentialsRefused(_refused_access(url, error)) from None
        raise


def _refused_access(url: str, error: BaseException) -> str:
    return f"{url} refused access: {first_line(error)}. Check the credentials and what they may do."


@contextmanager
def _without_refused_abort() -> Iterator[None]:
    """s3fs aborts an upload that fails. That takes a permission of its own, whose lack would hide why it failed."""
    try:
        yield
    except PermissionError as error:
        if getattr(error.__cause__, "operation_name", None) == "AbortMultipartUpload" and error.__context__:
            raise error.__context__ from error.__context__.__cause__
        raise


def s3_code(error: BaseException) -> str | None:
    return _answer(error).get("Error", {}).get("Code")


def _is_refusal(error: BaseException) -> bool:
    """Whether the server has answered, and would answer the same again."""
    status = _answer(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    is_a_gateways = status == 404 and s3_code(error) in ("404", "")  # as some answer while the server restarts
    may_pass = is_a_gateways or status in (408, 409, 429, 499) or s3_code(error) in _MAY_PASS
    return status is not None and (300 <= status < 500 or status == 501) and not may_pass


def _answer(error: BaseException) -> dict[str, Any]:
    """s3fs makes an OSError of any answer, and keeps botocore's error as its cause."""
    return getattr(error.__cause__, "response", None) or getattr(error, "response", None) or {}
