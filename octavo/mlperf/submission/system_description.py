"""The system description of a submission, `systems/<system>.json`."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from octavo.errors import InputError
from octavo.mlperf.submission.plan import SubmissionPlan
from octavo.utils.device import get_device_name, get_total_memory
from octavo.utils.output_file import write_json
from octavo.utils.text_io import read_json
from octavo.version import __version__

_ACCELERATOR_FIELDS = (
    "accelerator_model_name",
    "accelerator_memory_capacity",
    "accelerator_memory_configuration",
    "accelerator_host_interconnect",
    "accelerator_interconnect",
)
# The submission checker rejects an empty value, including the integer 0, in these fields.
REQUIRED_FIELDS = (
    "division",
    "submitter",
    "status",
    "system_name",
    "system_type",
    "number_of_nodes",
    "host_processor_model_name",
    "host_processors_per_node",
    "host_processor_core_count",
    "host_memory_capacity",
    "host_memory_configuration",
    "host_storage_capacity",
    "host_storage_type",
    "host_networking",
    "host_network_card_count",
    "host_networking_topology",
    "accelerators_per_node",
    *_ACCELERATOR_FIELDS,
    "cooling",
    "framework",
    "operating_system",
    "other_software_stack",
)
# These fields must be present, and may be empty.
OPTIONAL_FIELDS = (
    "system_type_detail",
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "accelerator_frequency",
    "accelerator_interconnect_topology",
    "accelerator_on-chip_memories",
    "hw_notes",
    "sw_notes",
)
_CPU_INFO_PATH = Path("/proc/cpuinfo")
_BYTES_PER_GIB = 2**30


def read_system_description(path: Path) -> dict[str, Any]:
    """Return the fields of an existing description, or none if `path` does not exist."""
    description = read_json(path) if path.exists() else {}
    if not isinstance(description, dict):
        raise InputError(f"{path} must hold a JSON object, got {type(description).__name__}")
    return description


def update_system_description(plan: SubmissionPlan, device: torch.device) -> list[str]:
    """Fill in the empty fields that can be detected, and return the required fields that are still empty."""
    path = plan.system_description_path
    detected_fields = {
        "division": plan.division,
        "submitter": plan.submitter,
        "system_name": plan.system,
        "system_type": plan.system_type,
        **_describe_host(),
        **_describe_accelerator(device),
        **_describe_software(device),
    }
    description = read_system_description(path)
    for name in (*REQUIRED_FIELDS, *OPTIONAL_FIELDS):
        description[name] = description.get(name) or detected_fields.get(name, "")
    if plan.system_type not in str(description["system_type"]):
        description["system_type"] = "datacenter,edge"

    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, description)
    return [name for name in REQUIRED_FIELDS if not description[name]]


def _describe_host() -> dict[str, str]:
    fields = {"number_of_nodes": "1", "host_memory_capacity": _format_capacity(psutil.virtual_memory().total)}
    cpu_info = _CPU_INFO_PATH.read_text() if _CPU_INFO_PATH.exists() else ""
    model_names = re.findall(r"^model name\s*: (.+)$", cpu_info, re.MULTILINE)
    socket_ids = set(re.findall(r"^physical id\s*: (\d+)$", cpu_info, re.MULTILINE))
    core_count = psutil.cpu_count(logical=False)
    if model_names:
        fields["host_processor_model_name"] = model_names[0]
    if socket_ids and core_count:
        fields["host_processors_per_node"] = str(len(socket_ids))
        fields["host_processor_core_count"] = str(core_count // len(socket_ids))
    return fields


def _describe_accelerator(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        return {"accelerators_per_node": "0", **dict.fromkeys(_ACCELERATOR_FIELDS, "N/A")}
    return {
        "accelerators_per_node": "1",
        "accelerator_model_name": get_device_name(device),
        "accelerator_memory_capacity": _format_capacity(get_total_memory(device)),
    }


def _describe_software(device: torch.device) -> dict[str, str]:
    software_stack = [f"Python {platform.python_version()}", f"LoadGen {version('mlcommons-loadgen')}"]
    if device.type == "cuda":
        software_stack.append(f"CUDA {torch.version.cuda}")
    return {
        "framework": f"Octavo {__version__}, PyTorch {torch.__version__}",
        "operating_system": platform.platform(),
        "other_software_stack": ", ".join(software_stack),
    }


def _format_capacity(byte_count: int) -> str:
    return f"{byte_count / _BYTES_PER_GIB:.0f} GiB"
