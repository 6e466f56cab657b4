"""Checks the calls made on the Flexiv emulator against a real flexivrdk. No SDK object is ever constructed.

As a script, under any Python that has flexivrdk, it prints that wheel's description as JSON.
"""

import ast
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

SDK_CLASSES = ("Robot", "Gripper")
SDK_RECORD_TYPES = ("RobotInfo", "RobotStates", "GripperParams", "GripperStates", "Mode", "OperationalStatus")
_MODULE_PREFIX_PATTERN = re.compile(r"(flexivrdk\._?flexivrdk\.|typing\.|collections\.abc\.|flexiv::rdk::)")
_SCALAR_TYPES = {
    "float": (float, int),
    "SupportsFloat": (float, int),
    "int": (int,),
    "SupportsInt": (int,),
    "bool": (bool,),
}


def describe_sdk() -> dict[str, Any]:
    """Return the installed wheel's version, method signatures and record members.

    pybind11 puts each method's signature on the first line of its docstring.
    """
    sdk = importlib.import_module("flexivrdk")
    methods = {
        f"{owner}.{name}": _MODULE_PREFIX_PATTERN.sub("", getattr(getattr(sdk, owner), name).__doc__.splitlines()[0])
        for owner in SDK_CLASSES
        for name in vars(getattr(sdk, owner))
        if name == "__init__" or not name.startswith("_")
    }
    members = {
        name: sorted(member for member in vars(getattr(sdk, name)) if not member.startswith("_"))
        for name in SDK_RECORD_TYPES
    }
    return {"version": sdk.__version__, "methods": methods, "members": members}


def _matches_annotation(value: Any, annotation: ast.expr, members: dict[str, list[str]]) -> bool:
    match annotation:
        case ast.BinOp(left, _, right):
            return _matches_annotation(value, left, members) or _matches_annotation(value, right, members)
        case ast.Subscript(ast.Name("Union"), ast.Tuple(options)):
            return any(_matches_annotation(value, option, members) for option in options)
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([inner, size])):
            return _matches_annotation(value, inner, members) and f"FixedSize({len(value)})" in ast.unparse(size)
        case ast.Subscript(ast.Name("list" | "Sequence"), item):
            return isinstance(value, list) and all(_matches_annotation(entry, item, members) for entry in value)
        case ast.Subscript(ast.Name("dict" | "Mapping"), ast.Tuple([_, item])):
            return isinstance(value, dict) and all(
                _matches_annotation(entry, item, members) for entry in value.values()
            )
        case ast.Name(name) if isinstance(value, dict):
            used_members = {value.get("member"), *value.get("fields", ())} - {""}
            return value.get("sdk_type") == name and used_members <= set(members.get(name, ()))
        case ast.Name(name):
            return type(value) in _SCALAR_TYPES.get(name, (str,) if name == "str" else ())
    return value is None and ast.unparse(annotation) == "None"


def find_mismatches(calls: list[tuple[dict[str, Any], Any]], wheel: dict[str, Any]) -> Iterator[str]:
    """Yield each difference between `calls`, with their results, and the `wheel` that `describe_sdk` described.

    It compares method names, argument counts and types, and each result's type and fields.
    """
    for call, result in calls:
        name = f"{call['owner']}.{call['method']}"
        if name not in wheel["methods"]:
            yield f"{name} does not exist"
            continue
        (function,) = ast.parse(f"def {wheel['methods'][name]}: ...").body
        assert isinstance(function, ast.FunctionDef)
        parameters = function.args.args[1:]
        required_count = len(parameters) - len(function.args.defaults)
        parameter_kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        empty = inspect.Parameter.empty
        signature = inspect.Signature(
            [
                inspect.Parameter(p.arg, parameter_kind, default=empty if i < required_count else 0)
                for i, p in enumerate(parameters)
            ]
        )
        try:
            bound_arguments = signature.bind(*call["arguments"], **call["keywords"]).arguments
        except TypeError as error:
            yield f"{name}: {error}"
            continue
        annotations = {parameter.arg: parameter.annotation for parameter in parameters} | {"return": function.returns}
        for argument, value in (bound_arguments | {"return": result}).items():
            if (annotation := annotations[argument]) and not _matches_annotation(value, annotation, wheel["members"]):
                yield f"{name}: {argument} is {value!r}, not {ast.unparse(annotation)}"


if __name__ == "__main__":
    print(json.dumps(describe_sdk(), indent=0))
