"""The agent's operator API, and the endpoints that share its code. Begin with the tables in `dispatch.py`."""
