"""A password in a URI is in no error, even if it was not escaped."""

import pytest

from offerd.runtime.provisioner.fetcher import sources
from offerd.runtime.provisioner.request import ProvisionError


@pytest.mark.parametrize("password", ["hunter2/x", "hunter2?x", "hunter2#x"])
def test_a_password_that_was_not_escaped_is_hidden_and_refused(password):
    uri = f"https://alice:{password}@host.invalid/file"
    assert sources.shown(uri) == "https://host.invalid/file"
    with pytest.raises(ProvisionError, match="%2F") as refused:
        sources.source_of(uri, None)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("uri", ["http://host:80/a@b", "http://host/a:b@c", "http://[::1]:80/a@b"])
def test_an_at_sign_in_a_path_is_shown(uri):
    assert sources.shown(uri) == uri
