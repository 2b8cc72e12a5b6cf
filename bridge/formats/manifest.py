"""bridge.json: checksums, and all that a format would lose. docs/formats.md describes it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from zlib_ng import zlib_ng

from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.tree import KeyPath
from bridge.formats import codec
from bridge.planning.provenance import Provenance

VERSION = 1


def _crc(body: Any) -> str:
    """Of the content, so that reformatting the file does not count as damage."""
    return f"{zlib_ng.crc32(json.dumps(body, sort_keys=True).encode()):08x}"


def _origin_to_json(origin: Provenance) -> dict[str, Any]:
    return {
        "direction": origin.direction,
        "rules": origin.rules,  # as a rules file spells them
        "sizes": origin.sizes,
        "had_like": origin.had_like,
        "tree": codec.encode(origin.tree, lambda path: None),
    }


def _origin_from_json(record: Mapping[str, Any]) -> Provenance:
    return Provenance(
        direction=record["direction"],
        rules=record["rules"],
        sizes=record["sizes"],
        had_like=record["had_like"],
        tree=codec.decode(record["tree"], lambda name, spec: spec),
    )


@dataclass(frozen=True)
class Manifest:
    """The content of a bridge.json. Each stored name is spelled out in this file, and follows no name in the code."""

    FILE: ClassVar[str] = "bridge.json"
    SIGN: ClassVar[re.Pattern[str]] = re.compile(r'{"crc32":"\w{8}","format":')  # how its text begins

    tree: Any = None  # encoded
    checksums: Mapping[str, list[int]] = field(default_factory=dict)  # of each stored array's chunks
    files: Mapping[str, int] = field(default_factory=dict)  # checksums of the metadata files
    origin: Provenance | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""

    def describing(self, tree: Any, names: Mapping[KeyPath, str]) -> "Manifest":
        return replace(self, tree=[codec.encode(tree, names.get)])

    def dumps(self) -> str:
        """The text, whose length does not depend on the checksums' values."""
        body = {
            "format": VERSION,
            "tree": self.tree,
            "checksums": {name: " ".join(f"{crc:08x}" for crc in crcs) for name, crcs in self.checksums.items()},
            "files": {name: f"{crc:08x}" for name, crc in self.files.items()},
            "origin": self.origin and _origin_to_json(self.origin),
            "notes": self.notes,
        }
        return json.dumps({"crc32": _crc(body), **body}, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str | bytes, where: object) -> "Manifest":
        with parsing(where):
            body = json.loads(text)
            if body["format"] != VERSION:
                raise BridgeError(f"{where} has format {body['format']!r}, not {VERSION}. Upgrade statebridge.")
            if body.pop("crc32") != _crc(body):
                raise Damaged(where, "it does not match its own checksum")
            return cls(
                tree=body["tree"],
                checksums={name: [int(crc, 16) for crc in crcs.split()] for name, crcs in body["checksums"].items()},
                files={name: int(crc, 16) for name, crc in body["files"].items()},
                origin=body["origin"] and _origin_from_json(body["origin"]),
                notes=body["notes"],
                where=str(where),
            )

    def mismatch(self, fault: str) -> BridgeError:
        return BridgeError(
            f"{self.where} does not describe the checkpoint beside it: {fault}. If that was saved again by another "
            f"program, remove {self.FILE}. Otherwise it is damaged: copy or convert it again."
        )

    def checksum(self, name: str, chunk: int) -> int | None:
        if name not in self.checksums:
            return None
        if chunk >= len(self.checksums[name]):
            raise self.mismatch(f"{name} has more chunks than it had")
        return self.checksums[name][chunk]
