"""HTTP and libprocess, on one port and one event loop."""
