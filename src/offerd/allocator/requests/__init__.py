"""The REQUEST call, by which a framework asks for slots. `reading.py` validates it, and `matcher.py` answers it."""
