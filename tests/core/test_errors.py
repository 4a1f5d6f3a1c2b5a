import sys

import pytest

from athena.core.errors import AthenaError, import_optional_dependency


@pytest.mark.parametrize(
    ("has_pip", "expected_command"),
    [
        (True, """'/my env/python' -m pip install "athena-defense[ray]\""""),
        (False, """uv pip install "athena-defense[ray]" --python '/my env/python'"""),
    ],
)
def test_missing_extra_names_an_installer_that_the_environment_has(monkeypatch, has_pip, expected_command):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr("athena.core.errors.find_spec", lambda name: has_pip)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(AthenaError) as error:
        import_optional_dependency("ray", "ray")
    assert str(error.value).endswith(expected_command)
