"""Rows from a dataset on the Hugging Face hub, or from a clone of one."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from ratchet.errors import InputError, first_line
from ratchet.files import limits
from ratchet.files.arrow_rows import class_names
from ratchet.files.cells import Line
from ratchet.recipe.sources import Source
from ratchet.urls import RUN, is_url

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MEDIA = re.compile(r"\b(Image|Audio|Video|Pdf|Nifti|Mesh)\(")


def is_hub_dataset(path: str) -> bool:
    """A hub name, or a folder whose card says which files make up its configurations."""
    if is_url(path) or not Path(path).is_absolute():
        return not (is_url(path) or path.startswith(RUN))
    card = Path(path, "README.md")
    front = re.match(r"---\s(.*?)\n---", card.read_text("utf-8", "replace"), re.DOTALL) if card.is_file() else None
    return bool(front and re.search(r"^configs:", front[1], re.MULTILINE))


def hub_rows(source: Source) -> Iterator[Line]:
    source = pinned(source)
    dataset = _load(source)
    # Read as Arrow, images stay the bytes of their files.
    media = [name for name, feature in dataset.features.items() if _MEDIA.search(repr(feature))]
    tables = dataset.select_columns(media).with_format("arrow")
    files = (table.to_pylist()[0] for table in tables) if media else repeat({})
    revision = f"@{source.revision}" if source.revision else ""
    folder = source.path if Path(source.path).is_dir() else f"hf://datasets/{source.path}{revision}"
    classes = class_names(dataset.features.arrow_schema)
    for index, (row, more_cells) in enumerate(zip(dataset.remove_columns(media), files, strict=False)):
        place = f"{source.path}, row {index + 1}"
        if sum(len(value) for value in row.values() if isinstance(value, str | bytes)) > limits.ROW_SIZE:
            raise limits.too_large(place)
        yield Line(place, row | more_cells, folder, classes)


def pinned(source: Source) -> Source:
    """A hub dataset at the commit that its revision names, or named when the hub was last reached."""
    if not is_on_the_hub(source):
        return source
    import huggingface_hub

    resolve = partial(huggingface_hub.resolve_revision, source.path, repo_type="dataset", revision=source.revision)
    with suppress(Exception):  # loading it says what is wrong
        try:
            return source.at(resolve().resolved)
        except huggingface_hub.errors.HfHubHTTPError as error:
            if error.response.status_code == 429:  # the library itself turns to its cache only from 500 on
                return source.at(resolve(local_files_only=True).resolved)
    return source


def is_on_the_hub(source: Source) -> bool:
    return is_hub_dataset(source.path) and not Path(source.path).is_dir()


def commit_of(source: Source) -> str | None:
    return source.revision if is_on_the_hub(source) and _COMMIT.fullmatch(source.revision or "") else None


def cached_commits(source: Source) -> list[str]:
    """Those of which `datasets` has a copy on this machine, the newest copy first."""
    import datasets

    owner, _, name = source.path.rpartition("/")
    folder = "___".join(filter(None, [owner, datasets.naming.camelcase_to_snakecase(name)]))
    copies = sorted(Path(datasets.config.HF_DATASETS_CACHE, folder).glob("*/*/*"), key=os.path.getmtime, reverse=True)
    return list(dict.fromkeys(copy.name for copy in copies if _COMMIT.fullmatch(copy.name)))


def _load(source: Source) -> Any:
    import datasets  # takes over a second, which local files need not pay
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    WebDataset.DECODERS.pop("pth", None)  # it would unpickle them
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report the dataset's name
    try:
        dataset = _dataset(source)
        if dataset.info.builder_name == "csv" and source.columns.recognises:  # or 007 would be 7, and NA nothing
            names = [name.lstrip(" ") for name in dataset.features]
            is_padded = names != list(dataset.features)
            as_text = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
            return _dataset(source, features=as_text, keep_default_na=False, skipinitialspace=is_padded)
        return dataset
    except InputError:
        raise
    except Exception as error:
        more = " ".join(str(error).splitlines()[1:2]) if "available configs" in str(error) else ""
        raise InputError(
            f"'{source.path}' is not a file here, and loading it from the Hugging Face hub failed: "
            f"{f'{first_line(error)}. {more}'.strip('. ')}. Check its path, config, split and revision; a private "
            "dataset needs HF_TOKEN."
        ) from error


def _dataset(source: Source, **options: Any) -> Any:
    """When the hub fails, `datasets` takes its newest copy of any commit, and finds none that was made with options.

    So each copy that is made here gets a link, by which it is found again without the hub.
    """
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    commit, asked = commit_of(source), [source.path, source.revision, source.config, source.data_dir, bool(options)]
    link = Path(datasets.config.HF_DATASETS_CACHE, "ratchet", hashlib.sha256(repr(asked).encode()).hexdigest())
    if commit and (link / "dataset_info.json").is_file():
        copy: Path | None = link.readlink()
    else:
        builder = datasets.load_dataset_builder(
            source.path, source.config, source.data_dir, revision=source.revision, **options
        )
        if not (isinstance(builder, Cache) and source.revision):
            builder.download_and_prepare()
            if commit and builder.hash == Path(builder.cache_dir).name:
                with suppress(FileExistsError):
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(Path(builder.cache_dir).absolute())
            return builder.as_dataset(source.split)
        copy = next(Path(builder.cache_dir).parents[1].glob(f"*/{commit}"), None) if commit else None
    if copy is None:
        raise InputError(
            f"The Hugging Face hub cannot be reached, and this machine has no copy of '{source.path}' at "
            f"{source.revision}. Try again when it can be."
        )
    config, version, _ = copy.parts[-3:]
    name = datasets.naming.camelcase_to_snakecase(source.path.rpartition("/")[2])
    cached = Cache(repo_id=source.path, dataset_name=name, config_name=config, version=version, hash=commit)
    return cached.as_dataset(source.split)
