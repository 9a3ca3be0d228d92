"""The schema of `qformat.json`, and reading and writing any manifest with checksums."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, StrictBool, StrictInt, StrictStr, ValidationError, model_validator

from octavo.errors import InputError
from octavo.quant.artifact.checksums import compute_checksums
from octavo.quant.recipe import AttentionScheme, LinearScheme
from octavo.utils.output_directory import require_complete
from octavo.utils.output_file import write_json
from octavo.utils.text_io import read_json

Manifest = TypeVar("Manifest", bound=BaseModel)


def _validate_relative_path(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ValueError(f"{name!r} is not a path inside the directory")
    return name


RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]
Checksums = dict[RelativePath, StrictStr | StrictInt | None]


class ArtifactMetadata(BaseModel):
    """Everything in an artifact except its tensors and files. `export.json` embeds it."""

    format_version: StrictInt
    recipe: dict[str, Any]
    provenance: dict[str, Any]
    rotation: StrictBool = False  # absent from format 1
    gelu: Literal["model", "erf", "tanh"] = "model"  # absent from format 1
    linears: dict[str, LinearScheme]
    attentions: dict[str, AttentionScheme]

    @model_validator(mode="after")
    def _reject_float_schemes(self) -> "ArtifactMetadata":
        for schemes in (self.linears, self.attentions):
            for name, scheme in schemes.items():
                if scheme.format == "float":
                    raise ValueError(f"{name} is listed as quantized, but its format is float")
        return self


class ArtifactManifest(ArtifactMetadata):
    shards: list[RelativePath]
    checksums: Checksums = {}


def read_manifest(path: Path, schema: type[Manifest], max_version: int) -> tuple[Manifest, dict[str, Any]]:
    """Return the validated manifest at `path`, and its JSON content, from which its own checksum is computed."""
    require_complete(path.parent)
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is invalid: it is not a JSON object")
    version = content.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is invalid: format_version must be a positive integer, got {version!r}")
    if version > max_version:
        raise InputError(
            f"{path} has format version {version}, and this Octavo reads versions 1 to {max_version}; upgrade Octavo"
        )
    try:
        return schema.model_validate(content), content
    except ValidationError as error:
        raise InputError(f"{path} is invalid: {format_validation_error(error)}") from error


def write_manifest(path: Path, manifest: BaseModel) -> None:
    """Write `manifest` with checksums of itself and of the files below its directory, which must be complete."""
    content = manifest.model_dump(mode="json", exclude={"checksums"})
    write_json(path, content | {"checksums": compute_checksums(path, content)})


def format_validation_error(error: ValidationError) -> str:
    """Describe the first invalid field as `key.key: reason`."""
    details = error.errors()[0]
    location = ".".join(str(key) for key in details["loc"])
    reason = details["msg"].removeprefix("Value error, ")
    return f"{location}: {reason}" if location else reason
