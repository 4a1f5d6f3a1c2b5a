from tests.output_defenses.fixtures import disable_onnx_runtime  # noqa: F401
