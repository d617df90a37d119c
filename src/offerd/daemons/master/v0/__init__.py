"""The v0 scheduler protocol, and the authentication of whoever speaks libprocess to the master."""
