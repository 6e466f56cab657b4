"""The arguments of every command. Nothing slow is imported here, so that help and usage errors are immediate."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from etude_core.errors import EtudeError
from etude_core.metaworld_tasks import DEFAULT_TASK, TRAINING_TASKS, UNSEEN_TASKS

MAX_PORT = 65535
MIN_BASE_TIMEOUT_S = 1
MAX_BASE_TIMEOUT_S = 600


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise EtudeError(f"{message}; see `{self.prog} --help`.")


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print(f"etude {version('etude')}")
        parser.exit()


type _Commands = argparse._SubParsersAction[_Parser]


def _make_integer_parser(minimum: int, maximum: int = 10**9) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} to {maximum}")
        return int(text)

    return parse_integer


def _parse_base_timeout(text: str) -> float:
    """Return a float even for `5`: the value is hashed into a model's name, and is a float once stored."""
    if not text.replace(".", "", 1).isdecimal() or not MIN_BASE_TIMEOUT_S <= float(text) <= MAX_BASE_TIMEOUT_S:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {MIN_BASE_TIMEOUT_S} to {MAX_BASE_TIMEOUT_S}")
    return float(text)


def _parse_name_pair(text: str) -> tuple[str, str]:
    local_name, _, external_name = text.partition("=")
    if not local_name or not external_name:
        raise argparse.ArgumentTypeError(f"{text!r} is not two names with = between them")
    return local_name, external_name


def _add_command(
    commands: _Commands, name: str, summary: str, default_workspace: str = ".", epilog: str = ""
) -> _Parser:
    """Add the command `name` with the flags that every command has, and return its parser."""
    parser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=epilog)
    parser.add_argument(
        "--workspace", type=Path, default=Path(default_workspace), metavar="DIR", help="(default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON lines only")
    return parser


def _add_device_flag(parser: _Parser) -> None:
    parser.add_argument(
        "--device", type=str.lower, choices=("auto", "cpu", "cuda"), default="auto", help="auto: a GPU if any"
    )


def _add_instruction_flag(parser: _Parser) -> None:
    parser.add_argument(
        "--instruction", help="the task, with any pictures as {mug.jpg} (default: that of the latest episode)"
    )


def _add_rank_flag(parser: _Parser) -> None:
    parser.add_argument(
        "--rank", action="store_true", help="let the reachability value choose among the policy's chunks"
    )


def _add_port_flag(parser: _Parser) -> None:
    parser.add_argument(
        "--port", type=_make_integer_parser(0, MAX_PORT), default=0, help="of the web page (default: any free one)"
    )


def _add_set_flag(parser: _Parser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of training.toml, such as sac.utd_ratio=8; repeatable",
    )


def _add_demo_command(commands: _Commands) -> None:
    tasks = f"Tasks in no demonstration: {', '.join(UNSEEN_TASKS)}. Demonstrated tasks: {', '.join(TRAINING_TASKS)}."
    parser = _add_command(
        commands, "demo", "teach a simulated arm a new task", default_workspace="etude-demo", epilog=tasks
    )
    _add_device_flag(parser)
    _add_set_flag(parser)
    parser.add_argument("--task", help=f"a Meta-World task (default: {DEFAULT_TASK})")
    parser.add_argument(
        "--env", metavar="FILE.py:FUNCTION", help="a function that returns a Gymnasium environment, in place of --task"
    )
    parser.add_argument(
        "--position-actions", action="store_true", help="the [-1, 1] action box of --env holds positions, not movements"
    )
    parser.add_argument(
        "--instruction", help="the sentence that the policy and the reward are given (default: the task's own)"
    )
    parser.add_argument(
        "--steps", type=_make_integer_parser(1), default=10_000, help="of practice in all (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=_make_integer_parser(0, 2**31 - 1), default=0, help="of layouts and exploration (default: 0)"
    )
    parser.add_argument(
        "--reward",
        type=str.lower,
        choices=("rewind", "value", "both", "sparse"),
        default="rewind",
        help="sparse: labels only",
    )
    parser.add_argument(
        "--demonstrations",
        type=_make_integer_parser(0, 50),
        default=0,
        help="train on this many of the task itself, and on no other task (default: none)",
    )


def _add_init_command(commands: _Commands) -> None:
    parser = _add_command(commands, "init", "make a workspace with a commented rig.toml")
    rigs = ("koch-bimanual", "koch-emulated", "fanuc", "fanuc-emulated", "flexiv", "flexiv-emulated", "so101", "sim")
    parser.add_argument("rig", type=str.lower, choices=rigs)


def _add_emulate_command(commands: _Commands) -> None:
    parser = _add_command(commands, "emulate", "emulate a device for the real driver to connect to")
    parser.add_argument("rig", type=str.lower, choices=("koch", "fanuc", "flexiv"))
    parser.add_argument(
        "--size",
        type=_make_integer_parser(32, 1920),
        nargs=2,
        default=(320, 240),
        metavar=("W", "H"),
        help="of its cameras",
    )
    parser.add_argument(
        "--dialect", type=str.lower, choices=("classic", "fanuc"), help="fanuc: of Stream Motion (default: the rig's)"
    )
    parser.add_argument(
        "--ports",
        type=_make_integer_parser(0, MAX_PORT),
        nargs=2,
        metavar=("UDP", "TCP"),
        help="fanuc: 0 is any (default: the rig's)",
    )
    parser.add_argument(
        "--sdk", choices=("1.7", "1.9"), default="1.9", help="flexiv: the flexivrdk version to emulate (default: 1.9)"
    )


def _add_calibrate_command(commands: _Commands) -> None:
    parser = _add_command(commands, "calibrate", "measure joints, cameras and latency, or check a calibration file")
    steps = ("joints", "geometry", "restore", "motors", "ports", "board", "camera", "latency", "moved", "check")
    parser.add_argument("step", type=str.lower, nargs="?", choices=steps, default="joints", help="(default: joints)")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="arms such as left_follower, cameras, or files (default: all)"
    )
    parser.add_argument("--joint", type=str.lower, help="motors: set up this servo alone")
    parser.add_argument(
        "--board-at", type=float, nargs=2, default=(200, 0), metavar=("X", "Y"), help="camera: its centre, in mm"
    )


def _add_doctor_command(commands: _Commands) -> None:
    parser = _add_command(commands, "doctor", "check every device, calibration, model and service, and the disk")
    _add_device_flag(parser)


def _add_teleop_command(commands: _Commands) -> None:
    parser = _add_command(commands, "teleop", "move the arms by hand without recording, and teach the home pose")
    _add_port_flag(parser)


def _add_record_command(commands: _Commands) -> None:
    parser = _add_command(commands, "record", "collect demonstrations")
    _add_instruction_flag(parser)
    _add_port_flag(parser)
    parser.add_argument(
        "--episodes", type=_make_integer_parser(1), help="stop after this many successes (default: at q)"
    )


def _add_illustrate_command(commands: _Commands) -> None:
    parser = _add_command(
        commands, "illustrate", "put crops of the objects in place of their words, in every demonstration"
    )
    _add_device_flag(parser)
    parser.add_argument(
        "--detector", default="google/owlvit-base-patch32", help="an OWL-ViT or OWLv2 model (default: %(default)s)"
    )
    parser.add_argument("--again", action="store_true", help="also those that were cropped or rejected before")
    parser.add_argument("--reject", nargs="+", metavar="EPISODE", help="give these their words back")


def _add_train_command(commands: _Commands) -> None:
    parser = _add_command(commands, "train", "fit the reward and pretrain the policy on the demonstrations")
    _add_device_flag(parser)
    _add_set_flag(parser)
    parser.add_argument("part", type=str.lower, nargs="?", choices=("reward", "policy"), help="(default: both)")
    parser.add_argument(
        "--updates",
        type=_make_integer_parser(1),
        help="of the policy, or of the reward in `train reward` (default: iql.updates or reward.updates)",
    )
    parser.add_argument(
        "--base", help="a policy to improve: a LeRobot checkpoint, ws://HOST:PORT or FILE.py:Class (default: as before)"
    )
    parser.add_argument(
        "--head", type=str.lower, choices=("direct", "flow", "dsrl"), help="of Etude's own policy, with no base"
    )
    parser.add_argument("--reward", help="rewind, value, both, or a plugin as FILE.py:Class (default: as before)")
    parser.add_argument("--python", default="", help="that runs the checkpoint or the plugins (default: Etude's own)")
    parser.add_argument(
        "--input",
        type=_parse_name_pair,
        action="append",
        default=[],
        metavar="OURS=THEIRS",
        help="the base's name for an input",
    )
    parser.add_argument(
        "--patience",
        dest="base_timeout_s",
        type=_parse_base_timeout,
        default=5.0,
        metavar="S",
        help="for a base's answer (default: %(default)s)",
    )


def _add_practice_command(commands: _Commands) -> None:
    parser = _add_command(commands, "practice", "improve the policy on the robot; run it again and it resumes")
    _add_device_flag(parser)
    _add_instruction_flag(parser)
    _add_rank_flag(parser)
    _add_port_flag(parser)
    _add_set_flag(parser)
    parser.add_argument("--episodes", type=_make_integer_parser(1), help="stop after this many (default: at q)")
    parser.add_argument(
        "--reset-motion", metavar="EPISODE", help="a recorded motion that puts the scene back between episodes"
    )
    parser.add_argument(
        "--reset-instruction", metavar="TEXT", help="or a demonstrated task that does, such as the reverse of this one"
    )
    parser.add_argument(
        "--detect", action="store_true", help="let a detector label; it can take a near miss for a success"
    )


def _add_rollback_command(commands: _Commands) -> None:
    parser = _add_command(commands, "rollback", "go back to an earlier version of the policy, and freeze learning")
    _add_instruction_flag(parser)
    parser.add_argument(
        "version", type=_make_integer_parser(0), nargs="?", help="(default: the one before that in use)"
    )


def _add_eval_command(commands: _Commands) -> None:
    parser = _add_command(commands, "eval", "measure the success rate, with a confidence interval")
    _add_device_flag(parser)
    _add_instruction_flag(parser)
    _add_rank_flag(parser)
    _add_port_flag(parser)
    parser.add_argument(
        "--episodes", type=_make_integer_parser(1), default=20, help="for each version (default: %(default)s)"
    )
    parser.add_argument(
        "--version",
        type=_make_integer_parser(0),
        action="append",
        help="give two to compare them blind (default: that in use)",
    )


def _add_report_command(commands: _Commands) -> None:
    _add_command(commands, "report", "write one HTML file with curves and videos")


def _add_episodes_command(commands: _Commands) -> None:
    parser = _add_command(commands, "episodes", "list, browse, relabel, trim, delete or restore the episodes")
    _add_port_flag(parser)
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument(
        "--label", nargs=2, metavar=("EPISODE", "OUTCOME"), help="success, failure, discarded or unlabelled"
    )
    actions.add_argument("--browse", action="store_true", help="serve the web page's episode browser")
    actions.add_argument(
        "--trim",
        nargs=3,
        metavar=("EPISODE", "START", "END"),
        help="keep these seconds; the original goes to the trash",
    )
    actions.add_argument(
        "--instruct", nargs="+", metavar=("EPISODE...", "TEXT"), help="give these episodes the instruction TEXT"
    )
    actions.add_argument("--delete", nargs="+", metavar="EPISODE", help="move these to the trash")
    actions.add_argument("--restore", nargs="+", metavar="EPISODE", help="move these out of the trash")
    actions.add_argument("--trash", action="store_true", help="list the episodes in the trash")
    actions.add_argument("--repair", action="store_true", help="rebuild damaged summaries, and restore directory names")


def _add_status_command(commands: _Commands) -> None:
    parser = _add_command(commands, "status", "list the tasks, episode counts, models, versions and disk use")
    parser.add_argument(
        "--verify", action="store_true", help="also read every journal, video and model; exit with 1 on a problem"
    )


def _add_rename_command(commands: _Commands) -> None:
    parser = _add_command(commands, "rename", "rename a task, and keep its policy and its versions")
    parser.add_argument("old_name", metavar="OLD", help="the task's instruction, with {} for each picture")
    parser.add_argument("new_name", metavar="NEW")


def _add_prune_command(commands: _Commands) -> None:
    parser = _add_command(commands, "prune", "remove old policy versions and caches")
    parser.add_argument("--cache", action="store_true", help="cached frames and features, which are rebuilt on demand")
    parser.add_argument(
        "--keep-versions",
        type=_make_integer_parser(1),
        metavar="N",
        help="keep each run's latest N, and those that are pinned or evaluated",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the sizes, and remove nothing")


def _add_import_command(commands: _Commands) -> None:
    parser = _add_command(commands, "import", "add a LeRobot dataset's episodes as demonstrations")
    parser.add_argument("source", nargs="?", metavar="PATH", help="a directory, or a name on the Hugging Face hub")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub (default: the format version's tag)")
    parser.add_argument(
        "--reward-only", action="store_true", help="for another robot's dataset, which cannot train the policy"
    )
    parser.add_argument("--instruction", help="in place of the dataset's own sentences")
    parser.add_argument(
        "--label",
        type=str.lower,
        choices=("success", "failure", "unlabelled"),
        help="in place of the dataset's own outcomes",
    )
    parser.add_argument("--default-instruction", metavar="INSTRUCTION", help="for the episodes that have no sentence")
    parser.add_argument(
        "--camera", type=_parse_name_pair, action="append", default=[], metavar="OURS=THEIRS", help="match a camera"
    )
    parser.add_argument("--same-order", action="store_true", help="the joints have other names, but the rig's order")
    parser.add_argument(
        "--same-robot", action="store_true", help="the dataset is of this robot, despite its robot_type"
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would be done, and write nothing")
    correction = parser.add_mutually_exclusive_group()
    correction.add_argument(
        "--replace", action="store_true", help="import known episodes again, and trash the old ones"
    )
    correction.add_argument("--undo", action="store_true", help="trash the latest import, or the latest of PATH")


def _add_export_command(commands: _Commands) -> None:
    parser = _add_command(
        commands, "export", "write the episodes as a LeRobot dataset, or the policy as ONNX; nothing is uploaded"
    )
    _add_device_flag(parser)
    parser.add_argument("destination", type=Path, metavar="DEST", help="a new directory, or a new .onnx file")
    parser.add_argument("--instruction", help="only this task")
    parser.add_argument("--version", type=_make_integer_parser(0), help="of the policy (default: that in use)")
    parser.add_argument(
        "--only", type=str.lower, choices=("demonstration", "practice", "evaluation"), help="only such episodes"
    )
    outcomes = parser.add_mutually_exclusive_group()
    outcomes.add_argument("--successes", action="store_true", help="leave out the failures (default)")
    outcomes.add_argument("--failures", action="store_true", help="include failures, which LeRobot's trainer imitates")
    parser.add_argument("--evaluations", action="store_true", help="include the episodes of `etude eval`")
    parser.add_argument(
        "--width", type=_make_integer_parser(32, 1920), help="of the pictures, in pixels (default: as recorded)"
    )


def _add_score_command(commands: _Commands) -> None:
    parser = _add_command(commands, "score", "plot progress, and list the episodes that look failed or mislabelled")
    _add_device_flag(parser)
    parser.add_argument(
        "source", nargs="?", metavar="PATH", help="a dataset or a video file (default: the workspace's episodes)"
    )
    parser.add_argument("--instruction", help="the task in words (default: each episode's own)")


def _add_serve_command(commands: _Commands) -> None:
    parser = _add_command(commands, "serve", "run the models for robots on other machines")
    _add_device_flag(parser)
    _add_instruction_flag(parser)
    parser.add_argument(
        "service", type=str.lower, nargs="?", choices=("policy",), help="the policy alone, in openpi's protocol"
    )
    parser.add_argument(
        "--host", help="(default: every address; for policy 127.0.0.1, and any other needs OPENPI_API_KEY)"
    )
    parser.add_argument(
        "--port",
        type=_make_integer_parser(0, MAX_PORT),
        help="the first of four (default: 7410; for policy the only one, 8000)",
    )
    parser.add_argument("--version", type=_make_integer_parser(0), help="policy: (default: that in use)")


def _add_pair_command(commands: _Commands) -> None:
    parser = _add_command(commands, "pair", "use the models of a host that runs `etude serve`")
    parser.add_argument("host", nargs="?", metavar="HOST[:PORT]")
    parser.add_argument("code", nargs="?", metavar="CODE", help="as the host prints it")
    parser.add_argument("--off", action="store_true", help="run the models on this machine again")


def _add_encode_command(commands: _Commands) -> None:
    parser = _add_command(commands, "encode", "compute every episode's features ahead of training")
    _add_device_flag(parser)
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="on a Ray cluster whose machines see the workspace at the same path"
    )


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of `etude`. It raises `EtudeError` for a usage error."""
    parser = _Parser(prog="etude", description="A robot learns a new task from a sentence, by practising.")
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, default=argparse.SUPPRESS, help="print Etude's version"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    _add_demo_command(commands)
    _add_init_command(commands)
    _add_emulate_command(commands)
    _add_calibrate_command(commands)
    _add_doctor_command(commands)
    _add_teleop_command(commands)
    _add_record_command(commands)
    _add_illustrate_command(commands)
    _add_train_command(commands)
    _add_practice_command(commands)
    _add_rollback_command(commands)
    _add_eval_command(commands)
    _add_report_command(commands)
    _add_episodes_command(commands)
    _add_status_command(commands)
    _add_rename_command(commands)
    _add_prune_command(commands)
    _add_import_command(commands)
    _add_export_command(commands)
    _add_score_command(commands)
    _add_serve_command(commands)
    _add_pair_command(commands)
    _add_encode_command(commands)
    return parser
