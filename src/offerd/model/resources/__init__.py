"""Resources, and exact arithmetic on them.

Begin with `kinds` and `algebra`. `decoding` and `encoding` convert from and to `Resource` messages, `text_forms` parses
what users type, and `operations` says what RESERVE, CREATE and the like do.
"""
