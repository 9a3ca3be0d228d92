"""An artifact in memory, and its files: `qformat.json`, the qparams and the weight shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from octavo.quant.artifact.checksums import verify_checksums
from octavo.quant.artifact.manifest import ArtifactManifest, ArtifactMetadata, read_manifest, write_manifest
from octavo.quant.artifact.provenance import remove_local_paths
from octavo.quant.qparams import QParams
from octavo.utils.hashing import hash_tensors, hash_value
from octavo.utils.safetensors_io import read_tensors, write_tensors

FORMAT_VERSION = 3
MANIFEST = "qformat.json"
QPARAMS_FILE = "qparams.safetensors"


@dataclass
class Artifact:
    """A quantized model without its config and tokenizer.

    Attributes:
        weights: Quantized values for the quantized layers, and float values for the other parameters.
        qparams: The schemes, scales, zero points and smoothing vectors.
        recipe: The recipe as JSON. It is only a record: `qparams` has the schemes that apply.
        provenance: A JSON record of the float model and the calibration data.
    """

    weights: Mapping[str, Tensor]
    qparams: QParams
    recipe: dict[str, Any]
    provenance: dict[str, Any]

    @classmethod
    def load(cls, directory: Path, weights: bool = True) -> "Artifact":
        """Read and verify the artifact in `directory`. Without `weights`, only the manifest and qparams are needed."""
        with open_artifact(directory, weights=weights) as artifact:
            return artifact

    @classmethod
    def from_metadata(cls, metadata: ArtifactMetadata) -> "Artifact":
        """Create an artifact that has schemes, but no tensors."""
        qparams = QParams(
            linears=dict(metadata.linears),
            attentions=dict(metadata.attentions),
            rotation=metadata.rotation,
            gelu=metadata.gelu,
        )
        return cls(weights={}, qparams=qparams, recipe=metadata.recipe, provenance=metadata.provenance)

    @property
    def nbytes(self) -> int:
        tensors = [*self.weights.values(), *self.qparams.tensors.values()]
        return sum(tensor.nbytes for tensor in tensors)

    @property
    def retrained(self) -> bool:
        return "retrained" in self.provenance

    @property
    def public_provenance(self) -> dict[str, Any]:
        """The provenance without the local paths that earlier releases stored. Use it in every published file."""
        return remove_local_paths(self.provenance)

    @property
    def content_hash(self) -> str:
        """A hash of all weight bytes, the qparams and the schemes, as they are now.

        Weights that were loaded with checksums contribute those, and are not read again. An artifact in memory and
        its stored copy therefore have different hashes.
        """
        if isinstance(self.weights, _ChecksummedWeights):
            weights_hash = self.weights.content_hash
        else:
            weights_hash = hash_tensors(sorted(self.weights.items()))
        qparams_hash = hash_tensors(sorted(self.qparams.tensors.items()))
        schemes = self.get_metadata().model_dump(mode="json", exclude={"format_version", "recipe", "provenance"})
        return hash_value([weights_hash, qparams_hash, schemes])

    def get_metadata(self) -> ArtifactMetadata:
        return ArtifactMetadata.model_validate(
            {
                "format_version": FORMAT_VERSION,
                "recipe": self.recipe,
                "provenance": self.public_provenance,
                "rotation": self.qparams.rotation,
                "gelu": self.qparams.gelu,
                "linears": self.qparams.linears,
                "attentions": self.qparams.attentions,
            }
        )

    def write_qparams_and_manifest(self, directory: Path, shard_names: Sequence[str]) -> None:
        """Complete the artifact in `directory`, which already holds the weight shards, config and tokenizer."""
        write_tensors(directory / QPARAMS_FILE, self.qparams.tensors)
        manifest = ArtifactManifest(**dict(self.get_metadata()), shards=list(shard_names))
        write_manifest(directory / MANIFEST, manifest)


@contextmanager
def open_artifact(directory: Path, *, weights: bool = True) -> Iterator[Artifact]:
    """Yield the artifact in `directory` while threads hash its files. Leaving the block raises if one differs."""
    manifest_path = directory / MANIFEST
    manifest, content = read_manifest(manifest_path, ArtifactManifest, FORMAT_VERSION)
    with verify_checksums(manifest_path, content, file_names=None if weights else (MANIFEST, QPARAMS_FILE)):
        artifact = Artifact.from_metadata(manifest)
        artifact.qparams.tensors = read_tensors(directory / QPARAMS_FILE)
        artifact.qparams.validate()
        if weights:
            artifact.weights = _read_weights(directory, manifest)
            artifact.qparams.validate_weights(artifact.weights)
        yield artifact


def is_artifact(directory: Path) -> bool:
    return (directory / MANIFEST).exists() or (directory / QPARAMS_FILE).exists()


class _ChecksummedWeights(Mapping[str, Tensor]):
    """Weights with the hash of their shards. The mapping is read-only, so that the hash cannot become stale."""

    def __init__(self, tensors: Mapping[str, Tensor], content_hash: str) -> None:
        self._tensors = tensors
        self.content_hash = content_hash

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _read_weights(directory: Path, manifest: ArtifactManifest) -> Mapping[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for shard_name in manifest.shards:
        tensors |= read_tensors(directory / shard_name)
    shard_checksums = [manifest.checksums.get(shard_name) for shard_name in manifest.shards]
    if None in shard_checksums:
        return tensors
    return _ChecksummedWeights(tensors, hash_value(shard_checksums))
