"""Loads the tensors that a model keeps in other files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, external_data_helper


def load_external_data(model: ModelProto, file: Path) -> None:
    """A data file must lie under the model's folder, or under that of the file which the model is a link to.

    The second is how Hugging Face's cache keeps a model: both of its files are links into one folder of blobs.
    """
    folder = file.absolute().parent
    allowed = folder.resolve(), file.resolve().parent
    for tensor in filter(external_data_helper.uses_external_data, _tensors_in(model)):
        base = folder
        for entry in tensor.external_data:
            if entry.key == "location":
                path = _real_path(folder, entry.value, allowed)
                base, entry.value = path.parent, path.name
        external_data_helper.load_external_data_for_tensor(tensor, str(base))
        tensor.data_location = TensorProto.DEFAULT


def _real_path(folder: Path, location: str, allowed: tuple[Path, ...]) -> Path:
    is_below = not Path(location).is_absolute() and ".." not in Path(location).parts
    if is_below and any(map((path := (folder / location).resolve(strict=True)).is_relative_to, allowed)):
        return path
    raise ValueError(f"{location!r} leads out of the model's folder")


def _tensors_in(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(inner)
