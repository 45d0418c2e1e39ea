"""How ranks that upload in the background say that they are done. Any writer can read it, even after a crash."""

from collections.abc import Sequence

from pydantic import TypeAdapter, ValidationError

from ratchet.store.entries import File
from ratchet.store.objects import Store

_RECEIPT = TypeAdapter(tuple[int, list[File]])


def write_receipt(store: Store, prefix: str, rank: int, ranks: int, files: Sequence[File]) -> None:
    """After the last of a rank's files, which are under `prefix` too."""
    store.write(f"{prefix}/receipt-{rank}.json", _RECEIPT.dump_json((ranks, list(files))))


def uploaded(store: Store, prefix: str) -> list[File] | None:
    """The files of all ranks. None while any rank lacks its receipt, or a receipt lacks its files."""
    sizes = store.sizes(prefix)
    contents = store.read([key for key in sizes if key.startswith(f"{prefix}/receipt-")])
    try:
        receipts = [_RECEIPT.validate_json(content or b"") for content in contents]
    except ValidationError:
        return None
    files = sorted((file for _, files in receipts for file in files), key=lambda file: file.key)
    is_whole = receipts and receipts[0][0] == len(receipts) and all(sizes.get(each.key) == each.size for each in files)
    return files if is_whole else None
