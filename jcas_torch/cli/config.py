"""The commands' options: their schemas, their composition with Hydra, and one-line errors for invalid input.

`hydra.main` reads only `sys.argv` and formats errors itself, so this module uses Hydra's compose API.
"""

import io
import os
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, cast

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import AfterValidator, Field
from yaml import YAMLError, safe_dump

from jcas_torch.errors import InputError
from jcas_torch.settings import Settings
from jcas_torch.utils.filesystem import write_file_atomically

ResolvedConfig = dict[str, Any]

PATH_KEYS = (
    "checkpoint",
    "input",
    "output",
    "results",
    "masks",
    "styles",
    "dataset.root",
    "dataset.corrections",
)

MAX_CHECK_POINTS = 20_000

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


class TrainOptions(Settings):
    """Options of train.py. conf/train.yaml documents them and sets their defaults."""

    dataset: dict[str, Any]
    model: dict[str, Any]
    learner: dict[str, Any]
    table: dict[str, Any] | None = None
    """The `_target_` config of the function that an experiment calls instead of `train_and_score`."""
    seed: int = Field(ge=0, lt=1 << 63)
    device: str
    output: UserPath
    overwrite: bool


class InferOptions(Settings):
    """Options of infer.py. conf/infer.yaml documents them and sets their defaults."""

    checkpoint: UserPath
    input: UserPath
    output: UserPath
    overlays: bool
    probabilities: bool
    mask_format: Literal["auto", "png", "tiff"]
    objects: bool
    split: bool | list[str]
    min_size: int = Field(ge=0)
    outlines: Literal["geojson", "imagej"] | None
    masks: UserPath | None
    dataset: dict[str, Any]
    styles: UserPath | None
    resample: bool
    match_channels: bool
    overwrite: bool
    device: str


class PaintOptions(Settings):
    """Options of jcas-paint. conf/paint.yaml documents them and sets their defaults."""

    input: UserPath
    model: dict[str, Any]
    device: str


class CheckOptions(Settings):
    """Options of jcas-check. conf/check.yaml documents them and sets their defaults."""

    results: UserPath
    points: int | None = Field(ge=1, le=MAX_CHECK_POINTS)
    seed: int | None = Field(ge=0, lt=1 << 63)
    window: bool
    masks: UserPath | None
    dataset: dict[str, Any]


def launch_command(config_name: str, command: Callable[[ResolvedConfig], None]) -> None:
    """Call `command` with conf/`config_name`.yaml and the command-line overrides, as a plain dict."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape characters that the terminal cannot encode, and line-buffer the output when it is piped.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    install_warning_formatter()
    with _report_input_errors(), initialize_config_module("jcas_torch.conf", config_name, version_base="1.3"):
        command_line = _parse_arguments(sys.argv[1:])
        if command_line.help or command_line.cfg:
            # Use a single write, so that `| head` cannot close the pipe between writes.
            sys.stdout.write(
                _format_config(_compose_config(config_name, _build_overrides(command_line)), command_line)
            )
        elif command_line.multirun:
            for options in _plan_sweep(config_name, command_line):
                command(options)
        else:
            command(_resolve_config(_compose_config(config_name, _build_overrides(command_line))))


def install_warning_formatter() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def _compose_config(config_name: str, overrides: list[str], job_index: int = 0) -> DictConfig:
    config = compose(config_name, overrides, return_hydra_config=True)
    hydra_config = config.hydra
    plugins = {hydra_config.runtime.choices["hydra/launcher"], hydra_config.runtime.choices["hydra/sweeper"]}
    if plugins != {"basic"} or hydra_config.mode == RunMode.MULTIRUN or hydra_config.sweeper.params:
        raise InputError("hydra: launchers and sweepers are not supported; sweep with --multirun key=a,b")
    hydra_config.job.num = job_index
    HydraConfig.instance().set_config(config)  # Required by ${hydra:key} interpolations.
    return config


def _format_config(config: DictConfig, command_line: Namespace) -> str:
    """Return the text that --help or --cfg prints."""
    settings_yaml = OmegaConf.to_yaml(
        _resolve_config(config) if command_line.resolve else _remove_hydra_node(config)
    )
    return (
        config.hydra.help.template.replace("$CONFIG", settings_yaml) if command_line.help else settings_yaml
    )


def _plan_sweep(config_name: str, command_line: Namespace) -> list[ResolvedConfig]:
    """Return the options of each sweep job, and record them in multirun.yaml.

    All jobs are composed before any runs, so that an invalid override in any job fails immediately.
    """
    jobs = []
    for job_index, overrides in enumerate(_expand_sweep(command_line)):
        config = _compose_config(config_name, overrides, job_index)
        options = _resolve_config(config)
        # A swept output path has a comma or an interpolation. Otherwise each job needs a subdirectory.
        if not any(re.match(r"output=.*(,|\$\{)", setting) for setting in command_line.settings):
            options["output"] = f"{options['output']}/{job_index}"
        jobs.append(options)
    if not jobs:
        raise InputError("--multirun: a setting has no values, so there is nothing to run")
    sweep_yaml = safe_dump(
        {"arguments": command_line.settings, "jobs": jobs}, sort_keys=False, allow_unicode=True
    )
    write_file_atomically(Path(config.hydra.sweep.dir, "multirun.yaml"), sweep_yaml.encode())
    return jobs


def _remove_hydra_node(config: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def _resolve_config(config: DictConfig) -> ResolvedConfig:
    try:
        options = OmegaConf.to_container(_remove_hydra_node(config), resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key}: must be given, as {error.full_key}=PATH") from None
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return cast(ResolvedConfig, options)


@contextmanager
def _report_input_errors() -> Iterator[None]:
    """Exit with a one-line `error:` message on an `InputError`, a Hydra error or invalid YAML."""
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except HydraException as error:
        sys.exit(f"error: {_format_hydra_error(error)}")
    except YAMLError as error:
        sys.exit(f"error: a config is not valid YAML: {' '.join(str(error).split())}")


def _parse_arguments(arguments: Sequence[str]) -> Namespace:
    parser = _InputErrorParser(add_help=False, allow_abbrev=False)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    command_line, unknown_arguments = parser.parse_known_intermixed_args(arguments)
    if unknown_arguments:
        flag = unknown_arguments[0]
        key = flag.lstrip("-").partition("=")[0]
        raise InputError(f"{flag}: no such flag; write a setting as {key}=VALUE, and --help lists them")
    if command_line.resolve and not (command_line.cfg or command_line.help):
        raise InputError("--resolve: requires --cfg job")
    return command_line


def _build_overrides(command_line: Namespace) -> list[str]:
    """Return the key=value arguments and --config-dir in Hydra's override syntax."""
    overrides = [_quote_path_argument(setting, command_line.multirun) for setting in command_line.settings]
    if command_line.config_dir is not None:
        directory = Path(command_line.config_dir).expanduser().absolute()
        if not os.path.isdir(directory):  # noqa: PTH112, since Path.is_dir raises on a name that is too long
            raise InputError(f"--config-dir: {command_line.config_dir}: no such directory")
        overrides.append(f"hydra.searchpath=[{_quote_string(f'file://{directory}')}]")
    return overrides


def _expand_sweep(command_line: Namespace) -> list[list[str]]:
    """Return the overrides of each sweep job: the Cartesian product of the arguments' values."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    # If a key is repeated, its last override takes precedence.
    overrides_by_key = {
        override.get_key_element(): override
        for override in parser.parse_overrides(_build_overrides(command_line))
    }
    return [list(job) for job in product(*map(_expand_override, overrides_by_key.values()))]


class _InputErrorParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message.removeprefix("argument "))


def _expand_override(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line}: list the values, or give a range()")
    return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]


def _quote_path_argument(argument: str, is_sweep: bool) -> str:
    """Quote the value of a path `argument`, so that Hydra does not parse commas, brackets, digits or `${`.

    If `is_sweep` and the path does not exist, commas still separate values and `${key}` is interpolated.
    """
    key, separator, value = argument.partition("=")
    if key not in PATH_KEYS or not separator or value == "null":
        return argument
    if not value:
        raise InputError(f"{key}: is empty; give a path")
    exists = os.path.lexists(value)
    if re.fullmatch(r"(['\"]).*\1", value) and not exists:
        return argument
    values = value.split(",") if is_sweep and not exists else [re.sub(r"(\\*)\$\{", r"\1\1\\${", value)]
    return f"{key}={','.join(map(_quote_string, values))}"


def _quote_string(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _format_hydra_error(error: HydraException) -> str:
    # Hydra's exception has an empty message when it wraps an OmegaConf error.
    first_line = (str(error) or str(error.__cause__)).splitlines()[0]
    if isinstance(error, OverrideParseException):
        return f"{error.override}: expected key=value, with quotes around a value that has spaces or brackets"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}: expected one of {', '.join(error.options)}, not {name!r}"
    if config_match := re.match(r"In '(experiment/[^']+)': Could not override '\w+@", first_line):
        return f"{config_match[1]}: its first line must be # @package _global_"
    if key_match := re.match(r"Could not override '([^']+)'", first_line):
        return f"{key_match[1]}: no such setting; --help lists them"
    if argument_match := re.match(r"Ambiguous value for argument '(.+)'", first_line):
        return f"{argument_match[1]}: put a list in [brackets], or add --multirun to run each value"
    return first_line
