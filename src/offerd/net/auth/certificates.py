"""A cluster's CA, and the certificates that it signs."""

import contextlib
import hmac
import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

CA_LIFE = timedelta(days=3650)
LIFE = timedelta(days=820)  # Safari refuses a server's certificate that is valid for over 825 days.
CLOCK_SKEW = timedelta(days=1)
MAX_COMMON_NAME = 64


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def of(cls, key: ec.EllipticCurvePrivateKey) -> "Authority":
        """The name follows from the key, so a renewed CA vouches for all that the earlier one signed."""
        name = _name(f"offerd CA {x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest[:4].hex()}")
        draft = _draft(name, key.public_key(), datetime.now(UTC) + CA_LIFE, is_ca=True).issuer_name(name)
        return cls(draft.sign(key, hashes.SHA256()), key)

    @classmethod
    def load(cls, certificates: bytes, key: bytes) -> "Authority":
        """Raise `ValueError` unless one of the certificates belongs to the key."""
        private = load_key(key)
        for certificate in x509.load_pem_x509_certificates(certificates):
            if certificate.public_key() == private.public_key():
                return cls(certificate, private)
        raise ValueError("it is not the key of the CA")

    @property
    def pem(self) -> str:
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    def issue(
        self, common_name: str, hosts: Iterable[str], key: ec.EllipticCurvePublicKey, life: timedelta = CA_LIFE
    ) -> str:
        """Return a certificate in PEM. One without hosts is for a client, and cannot pass for a daemon."""
        names = [_alternative_name(host) for host in hosts]
        end = min(self.certificate.not_valid_after_utc, datetime.now(UTC) + (min(life, LIFE) if names else life))
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if names else [])]
        draft = (
            _draft(_name(common_name), key, end, is_ca=False)
            .issuer_name(self.certificate.subject)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        if names:
            draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return draft.sign(self.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    def issue_to_client(self, name: str, life: timedelta = CA_LIFE) -> str:
        """Return a new key with its certificate, in PEM."""
        key = new_key()
        return self.issue(f"offerd client {name}", (), key.public_key(), life) + key_pem(key)

    def secret_of(self, principal: str, version: int = 0) -> str:
        """The secret of an agent's identity. It is derived, so that masters know it without having been told."""
        key = self.key.private_numbers().private_value.to_bytes(self.key.key_size)
        return hmac.digest(key, f"offerd secret {version} of {principal}".encode(), "sha256").hex()


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def load_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, None), ec.EllipticCurvePrivateKey):
            return key
    raise ValueError("expected an elliptic-curve key in PEM, without a passphrase")


def load_public_key(pem: str) -> ec.EllipticCurvePublicKey:
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(pem.encode()), ec.EllipticCurvePublicKey):
            return key
    raise ValueError("expected an elliptic-curve public key in PEM")


def key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    form, unencrypted = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, form, unencrypted).decode()


def public_key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return key.public_key().public_bytes(serialization.Encoding.PEM, form).decode()


def hosts_of(pem: bytes) -> list[str]:
    extensions = x509.load_pem_x509_certificate(pem).extensions
    lists = (it.value for it in extensions if isinstance(it.value, x509.SubjectAlternativeName))
    return [str(name.value) for names in lists for name in names]


def expiries(chain: bytes, authorities: Iterable[bytes]) -> dict[str, float]:
    """When a daemon's chain (in PEM) expires, and when the last of the CAs (in DER) that may have issued it does."""
    own = x509.load_pem_x509_certificates(chain)
    issuers = [it for it in map(x509.load_der_x509_certificate, authorities) if it.subject == own[-1].issuer]
    ends = {"own": min(it.not_valid_after_utc for it in own)}
    if issuers:
        ends["ca"] = max(it.not_valid_after_utc for it in issuers)
    return {name: end.timestamp() for name, end in ends.items()}


def _draft(name: x509.Name, key: ec.EllipticCurvePublicKey, end: datetime, is_ca: bool) -> x509.CertificateBuilder:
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
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - CLOCK_SKEW)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name[:MAX_COMMON_NAME])])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
