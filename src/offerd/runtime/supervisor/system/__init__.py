"""System calls, /proc and a small event loop. The rest of the runtime uses the first two as well."""
