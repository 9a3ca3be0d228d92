"""Destinations for the quantized blocks: memory, or one weight shard per block in a resumable output directory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from octavo.quant.artifact.artifact import MANIFEST, QPARAMS_FILE
from octavo.utils.hashing import hash_file
from octavo.utils.output_directory import OutputDirectory
from octavo.utils.safetensors_io import read_tensors, write_tensors

logger = logging.getLogger(__name__)

ARTIFACT_FILE_PATTERNS = (MANIFEST, QPARAMS_FILE, "weights*.safetensors", "config.json", "tokenizer*.json")


class BlockWriter(ABC):
    """Receives the blocks of a model in order.

    Attributes:
        block_count: The number of finished blocks, including those of an interrupted run.
        clipped_fractions: Their clipped fractions on the held-out samples, by module name.
    """

    def __init__(self) -> None:
        self.block_count = 0
        self.clipped_fractions: dict[str, float] = {}

    @abstractmethod
    def write_block(
        self, weights: Mapping[str, Tensor], qparams_tensors: Mapping[str, Tensor], clipped_fractions: dict[str, float]
    ) -> None:
        """Store the next block."""

    @abstractmethod
    def load_qparams_tensors(self) -> dict[str, Tensor]:
        """Return the qparams of the finished blocks, on the CPU, by safetensors key."""

    @abstractmethod
    def load_block_weights(self, block_index: int) -> Mapping[str, Tensor]:
        """Return a mapping that contains the stored weights of the finished block `block_index`."""

    def _record_block(self, clipped_fractions: Mapping[str, float]) -> None:
        self.block_count += 1
        self.clipped_fractions.update(clipped_fractions)


class InMemoryWriter(BlockWriter):
    """Collects the weights in `weights`, on the device that quantized them."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[str, Tensor] = {}
        self._qparams_tensors: dict[str, Tensor] = {}

    def write_block(
        self, weights: Mapping[str, Tensor], qparams_tensors: Mapping[str, Tensor], clipped_fractions: dict[str, float]
    ) -> None:
        # With the cache empty, the copies get new allocations and do not pin calibration's large temporary segments.
        torch.cuda.empty_cache()
        self.weights.update({name: weight.clone() for name, weight in weights.items()})
        self._qparams_tensors.update(qparams_tensors)
        self._record_block(clipped_fractions)

    def load_qparams_tensors(self) -> dict[str, Tensor]:
        return dict(self._qparams_tensors)

    def load_block_weights(self, block_index: int) -> Mapping[str, Tensor]:
        return self.weights


class _BlockRecord(TypedDict):
    file_hashes: list[str | None]
    clipped_fractions: dict[str, float]


class ShardWriter(BlockWriter):
    """Writes each block to `output` and records it there. Resumes after the last block whose files are intact."""

    def __init__(self, output: OutputDirectory) -> None:
        super().__init__()
        self._output = output
        self._records: list[_BlockRecord] = []
        for record in output.progress.get("blocks", []):
            if record["file_hashes"] != self._hash_block_files(self.block_count):
                break
            self._records.append(record)
            self._record_block(record["clipped_fractions"])
        if self.block_count > 0:
            logger.info("resuming after %d finished blocks", self.block_count)

    @property
    def shard_names(self) -> list[str]:
        return [self._get_shard_path(block_index).name for block_index in range(self.block_count)]

    def write_block(
        self, weights: Mapping[str, Tensor], qparams_tensors: Mapping[str, Tensor], clipped_fractions: dict[str, float]
    ) -> None:
        write_tensors(self._get_qparams_path(self.block_count), qparams_tensors)
        write_tensors(self._get_shard_path(self.block_count), weights)
        file_hashes = self._hash_block_files(self.block_count)
        self._records.append(_BlockRecord(file_hashes=file_hashes, clipped_fractions=clipped_fractions))
        self._output.save_progress(blocks=list(self._records))
        self._record_block(clipped_fractions)

    def load_qparams_tensors(self) -> dict[str, Tensor]:
        # Not kept in memory: small tensors that outlive each block fragment the heap, so RSS would grow with depth.
        tensors = {}
        for block_index in range(self.block_count):
            tensors.update(read_tensors(self._get_qparams_path(block_index)))
        return tensors

    def load_block_weights(self, block_index: int) -> Mapping[str, Tensor]:
        return read_tensors(self._get_shard_path(block_index))

    def _get_shard_path(self, block_index: int) -> Path:
        return self._output.staging_directory / f"weights-{block_index:03}.safetensors"

    def _get_qparams_path(self, block_index: int) -> Path:
        return self._output.scratch_directory / f"qparams-{block_index:03}.safetensors"

    def _hash_block_files(self, block_index: int) -> list[str | None]:
        paths = [self._get_shard_path(block_index), self._get_qparams_path(block_index)]
        return [hash_file(path) if path.exists() else None for path in paths]
