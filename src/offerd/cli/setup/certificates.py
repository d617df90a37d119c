"""A cluster's CA, and the certificates that it signs."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

CA_LIFE = timedelta(days=3650)
CLOCK_SKEW = timedelta(days=1)
MAX_COMMON_NAME = 64


@dataclass(frozen=True)
class Identity:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, certificate: bytes, key: bytes) -> "Identity":
        private = cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(key, None))
        return cls(x509.load_pem_x509_certificate(certificate), private)

    @property
    def certificate_pem(self) -> str:
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    @property
    def key_pem(self) -> str:
        form, unencrypted = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return self.key.private_bytes(serialization.Encoding.PEM, form, unencrypted).decode()


def new_ca() -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"offerd CA {x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest[:4].hex()}")
    draft = _draft(name, key, datetime.now(UTC) + CA_LIFE, is_ca=True).issuer_name(name)
    return Identity(draft.sign(key, hashes.SHA256()), key)


def issue(ca: Identity, common_name: str, hosts: Iterable[str]) -> Identity:
    """A certificate that expires with the CA. One without hosts is for a client, and cannot pass for a daemon."""
    key, names = ec.generate_private_key(ec.SECP256R1()), [_alternative_name(host) for host in hosts]
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if names else [])]
    draft = (
        _draft(_name(common_name), key, ca.certificate.not_valid_after_utc, is_ca=False)
        .issuer_name(ca.certificate.subject)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca.key.public_key()), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    )
    if names:
        draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return Identity(draft.sign(ca.key, hashes.SHA256()), key)


def _draft(name: x509.Name, key: ec.EllipticCurvePrivateKey, end: datetime, is_ca: bool) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - CLOCK_SKEW)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name[:MAX_COMMON_NAME])])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
