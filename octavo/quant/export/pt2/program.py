"""A directory of exported programs, and its manifest `export.json`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveInt, StrictInt, model_validator
from torch import Tensor
from torch.export import ExportedProgram

from octavo.ops.step import CacheShape
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.artifact.checksums import verify_checksums
from octavo.quant.artifact.manifest import ArtifactMetadata, Checksums, read_manifest, write_manifest
from octavo.quant.export.pt2 import dynamic_shapes, static_shapes
from octavo.quant.export.pt2.archive import load_program, save_program
from octavo.quant.export.pt2.bucket import Bucket
from octavo.quant.export.pt2.static_runner import StaticShapeRunner
from octavo.quant.graph.analysis import format_graph
from octavo.quant.lowering.lower import Lowered
from octavo.utils.output_file import write_text

FORMAT_VERSION = 2
MANIFEST = "export.json"
OPERATOR_LISTING = "operators.txt"
DYNAMIC_SHAPE_QLEVEL = 4

FloatDtypeName = Literal["torch.float32", "torch.bfloat16"]
CacheDtypeName = Literal[FloatDtypeName, "torch.int8", "torch.float8_e4m3fn"]


class ExportManifest(BaseModel):
    format_version: StrictInt
    qlevel: Literal[1, 2, 3, 4]
    dtype: FloatDtypeName
    bucket: Bucket | None
    cache: tuple[PositiveInt, PositiveInt, PositiveInt, CacheDtypeName] | None  # layers, KV heads, head size, dtype
    fingerprint: str
    artifact: ArtifactMetadata
    checksums: Checksums = {}

    @model_validator(mode="after")
    def _validate_bucket(self) -> "ExportManifest":
        if (self.bucket is None) != (self.qlevel == DYNAMIC_SHAPE_QLEVEL):
            raise ValueError(f"bucket must be null at qlevel {DYNAMIC_SHAPE_QLEVEL}, and set at any other")
        return self


@dataclass
class Program:
    """The exported programs of one artifact at one qlevel.

    Attributes:
        bucket: The static shapes, or None at qlevel 4.
        cache: The KV cache's shape, or None for an encoder.
        source: The artifact's schemes, recipe and provenance. Its tensors are in the `.pt2` files.
        fingerprint: The `Model.fingerprint` of the exported model.
    """

    directory: Path
    qlevel: int
    dtype: torch.dtype
    bucket: Bucket | None
    cache: CacheShape | None
    source: Artifact
    fingerprint: str

    @classmethod
    def open(cls, directory: Path) -> "Program":
        """Read the manifest and verify the checksums. `load_graph` reads the programs."""
        manifest, content = read_manifest(directory / MANIFEST, ExportManifest, FORMAT_VERSION)
        with verify_checksums(directory / MANIFEST, content):
            return cls(
                directory=directory,
                qlevel=manifest.qlevel,
                dtype=_parse_dtype(manifest.dtype),
                bucket=manifest.bucket,
                cache=_parse_cache_shape(manifest),
                source=Artifact.from_metadata(manifest.artifact),
                fingerprint=manifest.fingerprint,
            )

    @property
    def names(self) -> tuple[str, ...]:
        """The stems of the `.pt2` files."""
        return list_program_names(self.bucket, self.cache)

    def load_graph(self, device: torch.device) -> Lowered:
        """Load the programs onto `device`, behind the signature of a lowered graph."""
        programs = {name: load_program(self.directory / f"{name}.pt2", device) for name in self.names}
        runner: Any = create_runner(programs, self.bucket)
        needs_host = self.bucket is not None or self.source.qparams.needs_host
        return Lowered(graph=runner, cache=self.cache, needs_host=needs_host)

    def write_program(self, name: str, lowered: Lowered) -> None:
        """Export `lowered` as the program `name`, which is one of `names`."""
        save_program(export_program(lowered, self.bucket, name), self.directory / f"{name}.pt2")

    def write_listing_and_manifest(self, lowered: Lowered) -> None:
        """Complete the directory, which already holds the programs, config and tokenizer."""
        write_text(self.directory / OPERATOR_LISTING, format_graph(lowered.graph.graph))
        cache = None
        if self.cache is not None:
            cache = (self.cache.num_layers, self.cache.num_kv_heads, self.cache.head_size, str(self.cache.dtype))
        fields = {
            "format_version": FORMAT_VERSION,
            "qlevel": self.qlevel,
            "dtype": str(self.dtype),
            "bucket": self.bucket,
            "cache": cache,
            "fingerprint": self.fingerprint,
            "artifact": self.source.get_metadata(),
        }
        write_manifest(self.directory / MANIFEST, ExportManifest.model_validate(fields))

    def estimate_bytes(self, lowered: Lowered) -> int:
        """Return a lower bound of the programs' size: each file holds every tensor of the graph once."""
        tensors = [*lowered.graph.parameters(), *lowered.graph.buffers()]
        tensor_bytes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
        return len(self.names) * sum(tensor_bytes.values())


def list_program_names(bucket: Bucket | None, cache: CacheShape | None) -> tuple[str, ...]:
    """Return the stems of an export's `.pt2` files. The first is the program that runs a prompt."""
    if bucket is None:
        return (dynamic_shapes.PROGRAM_NAME,)
    return static_shapes.ENCODER_PROGRAM_NAMES if cache is None else static_shapes.DECODER_PROGRAM_NAMES


def export_program(lowered: Lowered, bucket: Bucket | None, name: str) -> ExportedProgram:
    if bucket is None:
        return dynamic_shapes.export_dynamic_program(lowered)
    return static_shapes.export_static_program(lowered, bucket, name)


def create_runner(programs: Mapping[str, Callable[..., Tensor]], bucket: Bucket | None) -> Callable[..., Tensor]:
    """Wrap the programs, keyed by name, in the signature of a lowered graph."""
    if bucket is None:
        return dynamic_shapes.DynamicShapeRunner(programs[dynamic_shapes.PROGRAM_NAME])
    return StaticShapeRunner(programs, bucket)


def is_program(directory: Path) -> bool:
    return (directory / MANIFEST).exists()


def _parse_dtype(name: CacheDtypeName) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def _parse_cache_shape(manifest: ExportManifest) -> CacheShape | None:
    if manifest.cache is None:
        return None
    num_layers, num_kv_heads, head_size, dtype_name = manifest.cache
    dtype = _parse_dtype(dtype_name)
    is_quantized = dtype.itemsize == 1  # qlevels 1 and 2 cache float values
    has_token_scales = any(scheme.has_token_scales for scheme in manifest.artifact.attentions.values())
    return CacheShape(
        num_layers=num_layers,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        dtype=dtype,
        static_paging=None if manifest.bucket is None else manifest.bucket.paging,
        has_token_scales=is_quantized and has_token_scales,
    )
