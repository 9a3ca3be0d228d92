"""Small artifacts for the export tests, and the loading of their exports in transformers."""

import contextlib
import json
import re

from compressed_tensors.transform import TransformConfig, apply_transform_config

import octavo
from tests import REPOSITORY, tiny

DOCUMENTED_PROMPT = [504, 3, 282]


def calibrate_model(float_model, directory, recipe="default"):
    """Save the transformers model in `directory`/float, and return its artifact in `directory`/artifact."""
    checkpoint = tiny.save_checkpoint(float_model, directory / "float")
    options = {"calibration": "sample", "calibration_samples": 2, "max_length": 128, "recipe": recipe}
    octavo.calibrate(checkpoint, directory / "artifact", **options)
    return directory / "artifact"


def build_one_layer(architecture, **config_overrides):
    layer_count_key = "n_layer" if architecture == "gptj" else "num_hidden_layers"
    return tiny.build_model(architecture, **{layer_count_key: 1}, **config_overrides)


def calibrate_one_layer(architecture, directory, recipe="default", **config_overrides):
    return calibrate_model(build_one_layer(architecture, **config_overrides), directory, recipe)


def load_in_transformers(model_class, directory, dtype):
    """Load a compressed-tensors checkpoint, and add the online transforms, which `from_pretrained` ignores."""
    model = model_class.from_pretrained(directory, dtype=dtype)
    content = json.loads((directory / "config.json").read_text())["quantization_config"].get("transform_config")
    if content:
        config = TransformConfig.model_validate(content)
        for group in config.config_groups.values():
            group.apply = [item for item in group.apply if item.is_online()]
        apply_transform_config(model, config)
    return model


def run_documented_example(export_name, working_directory):
    """Run the Python example of docs/export.md that reads the directory `export_name`, and return its variables."""
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/export.md").read_text(), re.DOTALL)
    [example] = [example for example in examples if f'"{export_name}"' in example]
    assert "octavo" not in example
    variables = {}
    with contextlib.chdir(working_directory):
        exec(example, variables)
    return variables
