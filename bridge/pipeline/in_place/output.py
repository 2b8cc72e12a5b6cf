"""The pending output of a bucket: it claims the destination, uploads under the final names, and commits."""

import hashlib
import posixpath
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from zlib_ng import zlib_ng

from bridge.core import executor
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError, StoreFailure
from bridge.core.text import listed
from bridge.formats import orbax
from bridge.formats.claim import Claim, Decision, claim_file, other_files
from bridge.formats.manifest import Manifest, NextManifest
from bridge.formats.writer import ONLY_FILE, Content, Edition, joined
from bridge.pipeline.in_place.clearing import Site
from bridge.pipeline.in_place.files import PartedFile, patched
from bridge.pipeline.in_place.replacing import plan_in_place
from bridge.pipeline.journal import Entries
from bridge.pipeline.layout import Layout
from bridge.pipeline.overwrite import Replacement
from bridge.pipeline.pending import Order, Terms, Tickets

_EDITIONS = 10**9
_MARKS = (orbax.STEP, orbax.COMMITTED)
_JOINING = Budget(threads=4, block_bytes=0)  # each thread may hold a part in memory

_Contents = Mapping[str, Sequence[Content]]  # by file, in the order in which the files are to be stored


class InPlace:
    """The `PendingOutput` of a destination whose folders cannot be renamed."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._destination = order.destination
        self._site = site = Site(order.destination, order.footprint.is_folder)
        self._tickets: dict[str, str] = {}
        self._made: set[str] = set()  # the files that an earlier attempt has put together
        self._is_deciding = False  # whether the deciding write may have been made
        self._is_committed = False

        earlier = site.claim()  # the preview has just looked
        if earlier and site.settle(earlier):
            earlier = None
        self._replacement = self._plan()
        taken = frozenset(other_files(self._destination) if self._destination.is_folder() else ())
        fingerprint = order.fingerprint and _hashed(order.fingerprint, taken)

        token = secrets.token_hex(8)
        self.has_dropped_work = bool(earlier and earlier.fingerprint and earlier.fingerprint != fingerprint)
        if earlier and fingerprint and earlier.fingerprint == fingerprint:
            self._claim = replace(earlier, token=token)
            self._tickets = site.tickets(earlier)
            self._claim.write(site.scratch)
            site.remove_incomplete()
        else:
            self._remove(earlier, token)
            self._claim = Claim(token, 1 + secrets.randbelow(_EDITIONS), fingerprint, order.ranks, data_files=[])
        self.terms = Terms(
            output=self._destination.path,
            scratch=self._claim.own_scratch(site.scratch).path,
            sign=claim_file(site.scratch).path,
            edition=Edition(self._claim.edition, taken),
            ranks=self._claim.ranks,
        )

    def trusted(self, layout: Layout, entries: Entries) -> Entries:
        """The parts that the service still has, by themselves or in a file that is made already."""
        if not (entries or self._tickets):
            return {}
        self._site.look()

        def check(name: str) -> Entries:
            file = self._file(layout, name)
            is_recorded = all(index in entries for index in file.indexes)
            if is_recorded and name != ONLY_FILE and file.is_made():
                self._made.add(name)
                return {index: entries[index] for index in file.indexes}
            tags = file.upload.tags(self._tickets[name]) if file.upload and name in self._tickets else None
            if tags is None:
                self._tickets.pop(name, None)
            return file.still_stored(dict(tags or {}), entries)

        sound = executor.run_requests(check, layout.by_file)
        return {index: entry for of_file in sound for index, entry in of_file.items()}

    def open(self, layout: Layout) -> Tickets:
        """Claim the names of the data files, and begin the uploads."""
        if not self._claim.data_files:
            self._claim = replace(self._claim, data_files=sorted(layout.data_files))
            self._claim.write(self._site.scratch)

        def begin(name: str) -> None:
            upload = self._file(layout, name).upload
            if upload:
                self._tickets[name] = upload.begin()

        count = len(self._tickets)
        executor.run_requests(begin, layout.by_file.keys() - self._tickets.keys() - self._made)
        if len(self._tickets) > count:
            self._site.record_tickets(self._claim, self._tickets)
        return self._tickets

    def commit(self, layout: Layout, entries: Entries, contents: Iterable[Content]) -> list[str]:
        """Put the files together, store the metadata, and write the deciding object last."""
        by_file: dict[str, list[Content]] = {}
        for content in contents:
            by_file[content.file] = by_file.pop(content.file, [])  # which moves the file to the end
            by_file[content.file].append(content)
        self._check_claim()
        if self._plan().deleted != self._replacement.deleted:
            raise self._interference(f"has changed {self._destination}")

        later: dict[str, list[Content]] = {}
        if self._site.is_folder and self._replacement.deleted:
            later = self._arrange_switch(by_file)
        *leading, deciding = by_file
        decision = self._decision(layout, by_file, later) if self._site.is_folder else None
        if decision:
            self._claim.decide(self._site.scratch, decision)

        with_blocks = [name for name in layout.by_file if name != deciding]
        executor.run(lambda name: self._store(layout, entries, by_file, name), with_blocks, _JOINING)
        self._store_documents({name: by_file[name] for name in leading if name not in layout.by_file})
        if self._site.is_folder:
            self._check_claim()
            self._check_are_there(layout, with_blocks, leading)
        self._is_deciding = True
        self._store(layout, entries, by_file, deciding)
        self._is_committed = True
        return self._clear_up(layout, decision, later)

    def close(self, keep: bool) -> None:
        """Remove the output, unless it is committed, is to be kept, or is another run's by now."""
        if self._is_committed:
            return
        self._site.look()
        claim = self._site.claim()
        if claim and claim.token == self._claim.token:
            if not self._site.settle(claim) and not keep:
                self._site.abort(claim, self._tickets)
                self._site.roll_back(claim)
            return
        if self._claim.fingerprint is None and not self._is_deciding:  # then no other run has taken these over
            self._site.abort(self._claim, self._tickets)
            self._site.delete(self._claim.data_files)
        if claim is None:
            self._site.clear_scratch()

    def _plan(self) -> Replacement:
        replacement = plan_in_place(self._destination, self._order.overwrite, self._order.footprint)
        if self._order.author:
            self._order.author.check(replacement)
        return replacement

    def _remove(self, earlier: Claim | None, token: str) -> None:
        """Remove what an earlier run left. It may be alive, so it loses its claim before it loses any file."""
        if earlier is None:
            self._site.clear_scratch()
            return
        earlier = replace(earlier, token=token, fingerprint=None)
        earlier.write(self._site.scratch)
        self._site.look()
        if self._site.settle(earlier):
            raise self._interference(f"has just written {self._destination}")
        self._site.roll_back(earlier)

    def _file(self, layout: Layout, name: str) -> PartedFile:
        return PartedFile(self._destination.store, self.terms, layout, name)

    def _arrange_switch(self, by_file: dict[str, list[Content]]) -> dict[str, list[Content]]:
        """Leave in `by_file` only new names, and the switch at the end. Returns the old files to write after it."""
        footprint = self._order.footprint
        assert footprint.switch is not None
        switch = by_file.pop(footprint.switch.file)
        folder, name = posixpath.split(footprint.switch.file)
        (manifest,) = by_file.pop(joined(folder, Manifest.FILE))
        upcoming = NextManifest(name, zlib_ng.crc32(switch[0].data), manifest.data.decode())
        by_file[joined(folder, NextManifest.FILE)] = [Content(NextManifest.FILE, upcoming.dumps())]

        later = {name: by_file.pop(name) for name in list(by_file) if name in self.terms.edition.taken}
        by_file[footprint.switch.file] = switch
        for name in later:
            # A step's metadata lists its other items too, and a file that is not the old checkpoint's stays as it is.
            if footprint.items or name in footprint.switch.same or name not in self._replacement.deleted:
                later[name] = []
        return {**later, manifest.file: []}

    def _decision(self, layout: Layout, by_file: _Contents, later: _Contents) -> Decision:
        *leading, deciding = by_file
        old = self._replacement.deleted
        return Decision(
            file=deciding,
            crc=zlib_ng.crc32(by_file[deciding][0].data) if old else None,
            creates=sorted({*layout.by_file, *leading}),
            deletes=sorted(old - {*by_file, *later}),
        )

    def _store(self, layout: Layout, entries: Entries, by_file: _Contents, name: str) -> None:
        if name not in layout.by_file:
            self._store_document(name, by_file[name])
        elif name not in self._made:
            self._file(layout, name).complete(self._tickets.get(name, ""), entries, by_file.get(name, ()))

    def _store_documents(self, documents: _Contents) -> None:
        """Store the files that have no blocks, all at once but for those that vouch for the others."""
        marks = [name for name in documents if posixpath.basename(name) in _MARKS]
        executor.run_requests(lambda name: self._store_document(name, documents[name]), documents.keys() - marks)
        for name in marks:
            self._store_document(name, documents[name])

    def _store_document(self, name: str, contents: Sequence[Content]) -> None:
        (self._destination / name).put(patched(bytearray(), 0, contents, grows=True))

    def _clear_up(self, layout: Layout, decision: Decision | None, later: _Contents) -> list[str]:
        try:
            if self._site.is_folder and not self._has_claim():
                self._check_has_survived(layout)
                return []
            if self._order.author and not self._site.is_folder and not self._has_claim():
                remedy = self._order.author.remedy
                return [f"Another run was writing {self._destination} too, and only one can remain. {remedy}"]
            for name, contents in later.items():
                if contents:
                    self._store_document(name, contents)
            if decision is None:
                self._site.look()  # joining the parts may have left more there
            self._site.roll_forward(decision)
        except (OSError, StoreFailure) as error:
            return [f"{self._destination} is complete, but {self._site.scratch} or old files are left: {error}"]
        return []

    def _has_claim(self) -> bool:
        self._site.look()
        claim = self._site.claim()
        return claim is not None and claim.token == self._claim.token

    def _check_claim(self) -> None:
        if not self._has_claim():
            raise self._interference(f"has taken over or removed the unfinished copy of {self._destination}")

    def _check_are_there(self, layout: Layout, with_blocks: Iterable[str], others: Iterable[str]) -> None:
        lost = [name for name in with_blocks if not self._file(layout, name).is_made()]
        lost += [name for name in others if not (self._destination / name).is_file()]
        if lost:
            raise self._interference(f"has removed or cut {listed(lost)} in {self._destination}")

    def _check_has_survived(self, layout: Layout) -> None:
        """A run that took the claim during the deciding write has either finished this output or begun to remove it."""
        is_taken = self._site.claim() is not None
        if is_taken or not all(self._file(layout, name).is_made() for name in layout.by_file):
            raise BridgeError(
                f"Another run took over {self._destination} just as this one committed it, so it may lack its data. "
                "Verify it once that run has ended. Let only one run at a time write that destination."
            )

    def _interference(self, deed: str) -> BridgeError:
        stages = f" {self._order.author.remedy}" if self._order.author else ""
        return BridgeError(
            f"Another program {deed}. Nothing was written. Let only one run at a time write that destination, and "
            f"start no CheckpointManager with cleanup_tmp_directories there meanwhile.{stages}"
        )


def _hashed(fingerprint: str, taken: frozenset[str]) -> str:
    """The names of an output depend on those that were there."""
    return hashlib.sha256(ascii((fingerprint, sorted(taken))).encode()).hexdigest()
