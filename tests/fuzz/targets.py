"""Each target can `run` an input, which raises on a fault, and draw a `sample` input that is nearly valid."""

from pkgutil import resolve_name

TARGETS = {
    "resources": "parsers:ResourceText",
    "attributes": "parsers:AttributeText",
    "flags": "flags:Flags",
    "recordio": "parsers:RecordIo",
    "json": "edges:JsonEdge",
    "libprocess": "edges:LibprocessEdge",
}


def load(name):
    """Only what it needs is imported, since instrumenting a module is slow."""
    return resolve_name(f"{__package__}.{TARGETS[name]}")()
