import ssl

import pytest

from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.tls import load_tls

from .conftest import MASTER_IP


@pytest.fixture
def tls_of(security):
    own = security / "masters" / MASTER_IP
    usual = {"ENABLED": "true", **{f"{name.upper()}_FILE": str(own / f"{name}.pem") for name in ("cert", "key", "ca")}}

    def tls_of(prefix="LIBPROCESS_SSL_", **variables):
        environment = {prefix + name: text for name, text in (usual | variables).items()}
        return load_tls(load_flags(MasterFlags, ["--work_dir=w"], environment))

    return tls_of


def test_variables_choose_what_is_verified(tls_of):
    assert tls_of(ENABLED="false") is None
    assert tls_of().proves_peers and tls_of("SSL_").proves_peers
    assert not tls_of(VERIFY_SERVER_CERT="false", CA_FILE="").proves_peers
    assert not tls_of(SUPPORT_DOWNGRADE="1").proves_peers
    assert tls_of(REQUIRE_CLIENT_CERT="1").server.verify_mode == ssl.CERT_REQUIRED
    assert tls_of(ENABLE_TLS_V1_0="1").server.minimum_version == ssl.TLSVersion.TLSv1_2
    assert tls_of(ENABLE_TLS_V1_2="0").server.minimum_version == ssl.TLSVersion.TLSv1_3
    assert not tls_of(HOSTNAME_VALIDATION_SCHEME="openssl").looks_up_names


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"VERIFY_DEPTH": "2"}, "LIBPROCESS_SSL_VERIFY_DEPTH is not supported"),
        ({"REQUIRE_CERTS": "1"}, "no such variable"),
        ({"REQUIRE_CERT": "1", "HOSTNAME_VALIDATION_SCHEME": "legacy"}, "not against the caller's name"),
        ({"REQUIRE_CERT": "1", "ENABLED": ""}, "protects nothing"),
        ({"ENABLED": "yes"}, "expected true or false"),
        ({"KEY_FILE": ""}, "needs LIBPROCESS_SSL_CERT_FILE and"),
        ({"KEY_FILE": "absent.pem"}, "No such file"),
        ({"CA_FILE": ""}, "needs a CA"),
        ({"CA_FILE": __file__}, "Cannot use --tls_ca_file"),
        ({"CIPHERS": "RC4-SHA"}, "Cannot use --tls_ciphers"),
        ({"ENABLE_TLS_V1_2": "0", "ENABLE_TLS_V1_3": "0"}, "expected one of 1.2, 1.3"),
    ],
)
def test_protection_that_would_not_be_given_stops_the_start(tls_of, variables, cause):
    with pytest.raises(FlagError, match=cause):
        tls_of(**variables)


def test_an_agent_refuses_a_masters_folder(security):
    with pytest.raises(FlagError, match="folder from agents/"):
        load_flags(AgentFlags, ["--work_dir=w", "--master=m", f"--security_dir={security}/masters/{MASTER_IP}"], {})
