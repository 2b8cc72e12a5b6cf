"""bridge.json: checksums, and all that a format would lose. docs/formats.md describes it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

from zlib_ng import zlib_ng

from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.tree import KeyPath
from bridge.formats import codec
from bridge.planning.provenance import Provenance
from bridge.storage.byte_sources import ByteSource

VERSION = 1


def _crc(body: Any) -> str:
    """The checksum of the content and not of the text, so that reformatting the file does not count as damage."""
    text = json.dumps(body, sort_keys=True, check_circular=False)
    return _hex(zlib_ng.crc32(text.encode()))


def _text(crc: str, body: Mapping[str, Any]) -> str:
    return json.dumps({"crc32": crc, **body}, separators=(",", ":"), check_circular=False)


def _hex(crc: int) -> str:
    return f"{crc:08x}"


def _join_checksums(crcs: Iterable[int]) -> str:
    return " ".join(map(_hex, crcs))


def _split_checksums(text: str) -> list[int]:
    return [int(crc, 16) for crc in text.split()]


def _origin_to_json(origin: Provenance) -> dict[str, Any]:
    record = {
        "direction": origin.direction,
        "rules": origin.rules,  # as a rules file spells them
        "sizes": origin.sizes,
        "had_like": origin.had_like,
        "tree": codec.encode(origin.tree, lambda path: None),
    }
    if origin.trainer:
        record["trainer"] = origin.trainer
    return record


def _origin_from_json(record: Mapping[str, Any]) -> Provenance:
    return Provenance(
        direction=record["direction"],
        rules=record["rules"],
        sizes=record["sizes"],
        had_like=record["had_like"],
        tree=codec.decode(record["tree"], lambda name, spec: spec),
        trainer=record.get("trainer"),
    )


@dataclass(frozen=True)
class Manifest:
    """The content of a bridge.json. Each stored name is spelled out in this file, and follows no name in the code.

    Attributes:
        tree: A list that holds the encoded tree, or None if the tree is not recorded.
        checksums: For each stored array, the CRC-32 of each of its chunks.
        files: The CRC-32 of each metadata file.
        origin: What the checkpoint was converted from, for the way back.
        notes: What else a writer or a batch wants to find again.
        where: The file that this was read from, for messages.
        is_inside: Whether that file is the checkpoint itself, and not one beside it.
    """

    FILE: ClassVar[str] = "bridge.json"
    SIGN: ClassVar[re.Pattern[str]] = re.compile(r'{"crc32":"\w{8}","format":')  # how its text begins

    tree: Any = None
    checksums: Mapping[str, list[int]] = field(default_factory=dict)
    files: Mapping[str, int] = field(default_factory=dict)
    origin: Provenance | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""
    is_inside: bool = False

    def describing(self, tree: Any, names: Mapping[KeyPath, str]) -> "Manifest":
        """A copy that records `tree`, whose tensors are stored under these `names`."""
        return replace(self, tree=[codec.encode(tree, names.get)])

    def dumps(self) -> str:
        """The text, whose length does not depend on the checksums' values."""
        body = self._body()
        return _text(_crc(body), body)

    def blank_text(self, names: Iterable[str]) -> str:
        """A text as long as `dumps` will give, once each of these arrays has one checksum."""
        blank = replace(self, checksums={name: [0] for name in names})
        return _text(_hex(0), blank._body())

    def _body(self) -> dict[str, Any]:
        return {
            "format": VERSION,
            "tree": self.tree,
            "checksums": {name: _join_checksums(crcs) for name, crcs in self.checksums.items()},
            "files": {name: _hex(crc) for name, crc in self.files.items()},
            "origin": _origin_to_json(self.origin) if self.origin else None,
            "notes": self.notes,
        }

    @classmethod
    def parse(cls, text: str | bytes, where: object) -> "Manifest":
        """The inverse of `dumps`. Errors name the file as `where`."""
        with parsing(where):
            body = json.loads(text)
            if body["format"] != VERSION:
                raise BridgeError(f"{where} has format {body['format']!r}, not {VERSION}. Upgrade statebridge.")
            if body.pop("crc32") != _crc(body):
                raise Damaged(where, "it does not match its own checksum")
            return cls(
                tree=body["tree"],
                checksums={name: _split_checksums(text) for name, text in body["checksums"].items()},
                files={name: int(crc, 16) for name, crc in body["files"].items()},
                origin=_origin_from_json(body["origin"]) if body["origin"] else None,
                notes=body["notes"],
                where=str(where),
            )

    @classmethod
    def parse_inside(cls, text: str | bytes, file: object) -> "Manifest":
        """As `parse`, for the text that a checkpoint of one file holds."""
        manifest = cls.parse(text, f"The {cls.FILE} in {file}")
        return replace(manifest, where=str(file), is_inside=True)

    def mismatch(self, fault: str) -> BridgeError:
        """The error for a checkpoint that is not what this manifest says."""
        if self.is_inside:
            return BridgeError(
                f"{self.where} is damaged, or is not what the {self.FILE} in it describes: {fault}. Copy or convert it "
                f"again. If it was saved again by another program, remove {self.FILE} from its metadata or entries."
            )
        return BridgeError(
            f"{self.where} does not describe the checkpoint beside it: {fault}. If that was saved again by another "
            f"program, remove {self.FILE}. Otherwise it is damaged: copy or convert it again."
        )

    def checksum(self, name: str, chunk: int) -> int | None:
        """The CRC-32 of one chunk of the stored array `name`, or None if that array has none."""
        if name not in self.checksums:
            return None
        if chunk >= len(self.checksums[name]):
            raise self.mismatch(f"{name} has more chunks than it had")
        return self.checksums[name][chunk]


@dataclass(frozen=True)
class NextManifest:
    """The bridge.json of an output that replaces another in place, since one write cannot change two files.

    Attributes:
        file: The deciding object, which is beside it.
        crc: That object's checksum once the replacement has happened. Until then, this manifest does not count.
        text: What bridge.json is to hold.
    """

    FILE: ClassVar[str] = "bridge.next.json"

    file: str
    crc: int
    text: str

    def dumps(self) -> bytes:
        """The content of its file."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def parse(cls, file: ByteSource) -> "NextManifest":
        """The inverse of `dumps`."""
        with parsing(file.name):
            return cls(**json.loads(file.take()))
