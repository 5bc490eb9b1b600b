"""Reject the edits to a script's source that the batched job would bypass."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from . import UnsupportedEditError
from .interface import SacScript

# run.py takes the place of these. After changing one, make run.py match it, and then update its hash.
REPLACED_SOURCE_HASHES = {
    "Trainer.step": "b7ad7aad6a7f",
    "Trainer.select_action": "42d35dabf8be",
    "run_training_loop": "42707c2a9a60",
    "main": "3e9f10c8084e",
    "if __name__ == '__main__'": "f2172a1aaa0d",
}
# The agent's tensors are on the device, so the worker's copy is current only at a checkpoint, where these run.
CHECKPOINT_FUNCTIONS = {
    "Trainer.state_dict",
    "Trainer.load_state_dict",
    "Trainer.export_policy",
    "RunDirectory.write_checkpoint",
}
DEVICE_ATTRIBUTES = {"agent", "update_agent", "critic_inputs"}
SUPPORTED_USES = {
    "self.agent = Agent(args, obs_dim, self.action_dim).to(args.device)",
    "self.update_agent = compile_function(self.agent.update, args)",
    "self.trainer.agent.critic.alpha.item()",
}


def iterate_definitions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Each function and method by its qualified name, and each other statement by its first line."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from iterate_definitions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        else:
            yield prefix + ast.unparse(node).splitlines()[0].removesuffix(":"), node


def describe_syntax(node: object) -> object:
    """The tree without its docstrings. Unlike `ast.dump` and `ast.unparse`, it is the same in each Python version."""
    if isinstance(node, ast.AST):
        fields = {name: describe_syntax(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return type(node).__name__, fields
    if isinstance(node, list):
        items = [item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
        return list(map(describe_syntax, items))
    return node


def hash_definition(definitions: list[tuple[str, ast.stmt]], name: str) -> str:
    description = describe_syntax([node for other_name, node in definitions if other_name == name])
    return hashlib.sha256(repr(description).encode()).hexdigest()[:12]


def find_unsupported_use(definition: ast.stmt) -> ast.Attribute | None:
    uses = [node for node in ast.walk(definition) if isinstance(node, ast.Attribute) and node.attr in DEVICE_ATTRIBUTES]
    candidates = [node for node in ast.walk(definition) if uses and isinstance(node, ast.Assign | ast.Call)]
    supported = {child for node in candidates if ast.unparse(node) in SUPPORTED_USES for child in ast.walk(node)}
    return next((node for node in uses if node not in supported), None)


def validate_source(script: SacScript) -> None:
    tree = ast.parse(Path(script.__file__).read_bytes())
    definitions = list(iterate_definitions(tree.body))
    for name, expected in REPLACED_SOURCE_HASHES.items():
        if (actual := hash_definition(definitions, name)) != expected:
            raise UnsupportedEditError(f"`{name}` is edited (hash {actual}), and the batched job runs its own version")
    for name, definition in definitions:
        if name not in CHECKPOINT_FUNCTIONS | REPLACED_SOURCE_HASHES.keys() and (
            use := find_unsupported_use(definition)
        ):
            location = f"`{name}` (line {use.lineno})"
            raise UnsupportedEditError(f"{location} uses `{ast.unparse(use)}`, which is on the device during training")
