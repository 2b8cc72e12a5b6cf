"""The work behind the verbs: opening any source, planning for a destination, writing and verifying."""
