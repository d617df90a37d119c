"""The parsers of what users type, and of RecordIO. Each either refuses an input or gives something that holds up."""

import contextlib
import json

from differential import samples
from offerd.model.errors import InvalidError
from offerd.model.resources import text_forms
from offerd.model.resources.decoding import from_encoded
from offerd.model.resources.encoding import encode_resources
from offerd.wire import recordio
from offerd.wire.codec import JSON
from offerd.wire.errors import WireError
from offerd.wire.proto import mesos_pb2 as pb

ITEMS = ["cpus:4.5", "mem(web/a):1e3", "ports:[1-9, 20-20]", "bugs:{a,b}", "gpus:0", "rack:r1", "é: -0", "disk(*):.5"]


class Parser:
    def close(self):
        """A parser keeps nothing."""

    def sample(self, random):
        return random.choice(";\n").join(random.sample(ITEMS, random.randint(1, 3))).encode()


class ResourceText(Parser):
    def run(self, data):
        for parse in (text_forms.parse_quantities, text_forms.parse_weights):
            with contextlib.suppress(InvalidError):
                parse(data.decode(errors="replace"))
        try:
            resources = text_forms.parse_resources(data.decode(errors="replace"))
        except InvalidError:
            return
        assert from_encoded(encode_resources(resources)) == resources
        assert resources in resources + resources

    def sample(self, random):
        listed = json.dumps([*samples.reservable(random), samples.volume(random)][: random.randint(1, 3)]).encode()
        return random.choice([listed, super().sample(random), super().sample(random), b"web=2,db=.5"])


class AttributeText(Parser):
    def run(self, data):
        try:
            attributes = text_forms.parse_attributes(data.decode(errors="replace"))
        except InvalidError:
            return
        assert [JSON.parse(pb.Attribute, JSON.encode(it)) for it in attributes] == attributes


class RecordIo(Parser):
    """The first byte is the size of the pieces in which the stream arrives, which must make no difference."""

    def run(self, data):
        size, stream = data[0] + 1 if data else 1, data[1:]
        whole = self._decode([stream])
        assert self._decode(stream[start : start + size] for start in range(0, len(stream), size)) == whole
        if whole:
            assert self._decode(map(recordio.encode, whole)) == whole

    def sample(self, random):
        return b"\2" + b"".join(recordio.encode(random.randbytes(random.randrange(20))) for _ in range(3))

    def _decode(self, pieces):
        decoder = recordio.Decoder(1000)
        with contextlib.suppress(WireError):
            return [record for piece in pieces for record in decoder.feed(piece)]
