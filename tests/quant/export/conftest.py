import pytest

from tests.support.exports import calibrate_one_layer


@pytest.fixture(scope="session")
def one_layer_artifacts(tmp_path_factory):
    """Artifacts of the default recipes. Export time is proportional to the layer count."""
    return {name: calibrate_one_layer(name, tmp_path_factory.mktemp(name)) for name in ("bert", "gptj", "llama")}
