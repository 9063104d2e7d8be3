"""Each run's secret and certificates. They follow from one key of the operator's, so it need never read them back."""

import base64
import hmac
import logging
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from tenacity import before_sleep_log, retry, retry_if_exception_type, stop_after_delay, wait_random_exponential

from headway.runtime.rpc import AUTHORITY, CERTIFICATE, KEY, TLS_NAME, Access
from headway_operator.api import Api, ApiAwayError
from headway_operator.names import RunRef

SECRET = "secret"
_OPERATOR_KEY = "headway-operator-key"
# They are good for this run alone, and go with it, so an expiry could only end a long run.
_LIFETIME = datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


@retry(
    retry=retry_if_exception_type(ApiAwayError),
    wait=wait_random_exponential(0.25, 10),
    stop=stop_after_delay(300),
    before_sleep=before_sleep_log(logging.getLogger(__name__), logging.WARNING),
    reraise=True,
)
async def operator_key(api: Api, namespace: str) -> bytes:
    """Made at the first start. If it is lost, each run gets a new Secret, and new pods with it."""
    metadata = {"namespace": namespace, "name": _OPERATOR_KEY}
    made = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {SECRET: secrets.token_hex(32)}}
    while not (found := await api.get("Secret", namespace, _OPERATOR_KEY)):
        await api.create_if_absent(made)
    return base64.b64decode(found["data"][SECRET])


@dataclass(frozen=True)
class RunKeys:
    name: str
    """Of their Secret. Nobody can guess it, and so make that Secret first."""
    content: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, key: bytes, run: RunRef) -> Self:
        def derived(purpose: str) -> bytes:
            return hmac.digest(key, f"{purpose} {run.uid}".encode(), "sha256")

        authority, server = (
            ec.derive_private_key(1 + int.from_bytes(derived(purpose)[:31]), ec.SECP256R1())
            for purpose in ("authority", "server")
        )
        hosts = x509.SubjectAlternativeName([x509.DNSName(TLS_NAME), x509.DNSName(run.host("redis"))])
        signs = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        content = {
            SECRET: derived("secret").hex(),
            AUTHORITY: _certificate("authority", authority, authority, x509.BasicConstraints(True, 0), signs),
            CERTIFICATE: _certificate("server", server, authority, hosts),
            KEY: server.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        }
        return cls(run.child(f"keys-{derived('name').hex()[:12]}"), content)

    def access(self, tls: bool) -> Access:
        return Access(self.content[SECRET], {AUTHORITY: self.content[AUTHORITY].encode()} if tls else {})


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
) -> str:
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN=Headway run {each}") for each in (name, "authority"))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *_LIFETIME)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=not isinstance(extension, x509.SubjectAlternativeName))
    # Python 3.13 and later insist on these two.
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    builder = builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False)
    return builder.sign(signer, SHA256()).public_bytes(Encoding.PEM).decode()
