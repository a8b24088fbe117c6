from pathlib import Path

import pytest

from omlx_lite.config import (
    STARTER_SOURCE,
    ConfigWatcher,
    get_user_config_path,
    load_config,
    set_pulled,
)
from omlx_lite.errors import SetupError
from omlx_lite.units import parse_duration, parse_size

VALID_YAML = """\
default: b
models:
  a:
    source: org/a
  b:
    source: ./weights
    preserve_thinking: true
"""


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "weights").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def load_yaml(content, model=None):
    path = Path("../models.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, model)


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML.encode("utf-8-sig"),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("\n", "\r\n"),
        VALID_YAML.replace("true", "yes"),
        VALID_YAML.replace("./", "~/"),
        VALID_YAML + "# a\xa0note\n",
        VALID_YAML + "    sampling:\n    aliases:\n",
    ],
)
def test_encoding_and_formatting_variants_load_identically(content, tmp_path):
    config = load_yaml(content)
    assert config == load_yaml(VALID_YAML)
    assert config.models["b"].source == str((tmp_path / "weights").resolve())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            VALID_YAML.replace("preserve_t", "preserv_t"),
            "line 7: .* Did you mean 'preserve_thinking'",
        ),
        (VALID_YAML.replace("source: org", "sorce: org"), "line 4: .* Did you mean 'source'"),
        (VALID_YAML + "    sampling: {temprature: 1}\n", "line 8: .* Did you mean 'temperature'"),
        (VALID_YAML + "  a:\n    source: org/c\n", "line 8: 'a' is already set"),
        (VALID_YAML.replace("true", "maybe"), "line 7: models.b.preserve_thinking"),
        (VALID_YAML.replace("    source: org", "\tsource: org"), "line 4: .* Indent with spaces"),
        (VALID_YAML.replace(": org", ":\xa0org"), "line 4: there is a no-break space"),
        (VALID_YAML.replace("  b:", "\xa0 b:"), "line 5: there is a no-break space"),
        (VALID_YAML.replace("default: b", "default: c"), "line 1: .* a, b"),
        (VALID_YAML + "    chat_template: nativ\n", "line 8: .* inline, native"),
        (VALID_YAML + "  c:\n", "line 8: models.c"),
        (VALID_YAML.encode() + b"# caf\xe9\n", "UTF-8"),
        ("", "models:"),
    ],
)
def test_config_error_reports_the_line_number(text, message):
    with pytest.raises(SetupError, match=message) as exc_info:
        load_yaml(text)
    assert "\n" not in str(exc_info.value)


def test_model_may_be_a_name_hub_id_or_directory():
    assert load_yaml(VALID_YAML, "a").default == "a"
    for model, short_name in (("org/other", "other"), ("../weights/", "weights")):
        config = load_yaml(VALID_YAML, model)
        assert (
            config.resolve_name(None)
            == config.resolve_name(short_name)
            == config.resolve_name(model)
            == model
        )
    assert load_yaml(VALID_YAML, "../weights").models["../weights"].preserve_thinking is True
    with pytest.raises(SetupError, match="a, b"):
        load_yaml(VALID_YAML, "missing")


def test_only_the_starter_model_is_served_without_config():
    assert [model.source for model in load_config(None, None).models.values()] == [STARTER_SOURCE]
    config = load_config(None, "qwen3.8-27b")
    assert config.models["qwen3.8-27b"].source == "mlx-community/Qwen3.8-27B-4bit"


@pytest.mark.parametrize("name", ["on", "off", "yes", "3.10", "1e3", "2024-01-01"])
def test_name_is_parsed_as_text_and_a_value_as_a_boolean(name):
    config = load_yaml(
        f"default: {name}\nmodels:\n  a: &a {{source: org/a, aliases: [no, 1.50]}}\n"
        f"  {name}:\n    <<: *a\n    chat_template_kwargs: {{enable_thinking: off}}\n"
    )
    assert (config.default, list(config.models)) == (name, ["a", name])
    assert config.models[name].aliases == ["no", "1.50"]
    assert config.models[name].chat_template_kwargs["enable_thinking"] is False


def test_per_user_file_is_the_last_choice():
    get_user_config_path().parent.mkdir(parents=True)
    get_user_config_path().write_text("models: {user: {source: org/a}}")
    assert load_config(None, None).default == "user"
    Path("models.yaml").write_text("models: {local: {source: org/a}}")
    assert load_config(None, None).default == "local"
    assert load_yaml(VALID_YAML).default == "b"


def test_pulled_model_is_served_with_its_bundled_settings():
    set_pulled("mlx-community/Qwen3.8-27B-4bit", True)
    set_pulled("org/new", True)
    config = load_yaml(VALID_YAML + '    aliases: ["*"]\n')
    assert (config.resolve_name("new"), config.resolve_name("other")) == ("org/new", "b")
    assert list(config.models) == ["a", "b", "qwen3.8-27b", "org/new"]
    assert config.resolve_name("mlx-community/Qwen3.8-27B-4bit") == "qwen3.8-27b"
    assert config.models["qwen3.8-27b"].draft_model
    for model in ("new", "https://huggingface.co/org/new/tree/main", "hf.co/org/new?a=b"):
        assert load_yaml(VALID_YAML, model).default == "org/new"


def test_watcher_retains_the_last_valid_file_and_logs_an_error_once(caplog):
    watcher, path = ConfigWatcher(load_yaml(VALID_YAML, "a")), Path("../models.yaml")
    path.write_text(VALID_YAML + "    max_model_len: 100\n")
    edited = watcher.get_config()
    assert (edited.default, edited.models["b"].max_model_len) == ("a", 100)
    path.write_text(VALID_YAML + "    max_model_len: many\n")
    assert watcher.get_config() == watcher.get_config() == edited
    assert caplog.text.count("line 8: models.b.max_model_len") == 1
    path.unlink()
    assert watcher.get_config() == edited


def test_sizes_and_durations_are_parsed():
    sizes = [parse_size(text) for text in ("0", "512MB", "512mb", "0.5 GiB", "2k")]
    assert sizes == [0, 2**29, 2**29, 2**29, 2048]
    durations = [parse_duration(text) for text in ("2s", "30M", "24H", "1.5d")]
    assert durations == [2, 1800, 86400, 129600]
    for parse, text in ((parse_size, "-1GB"), (parse_size, "1,5GB"), (parse_duration, "2 weeks")):
        with pytest.raises(ValueError, match="Write it like"):
            parse(text)


def test_quoted_kv_bits_is_a_number(tmp_path):
    (tmp_path / "models.yaml").write_text('models: {a: {source: org/a, kv_bits: "8"}}')
    assert load_config(tmp_path / "models.yaml", None).models["a"].kv_bits == 8
