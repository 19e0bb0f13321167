"""The rules of the repository's layout, which no linter can check through the links."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import shardwell

ROOT = Path(__file__).parents[1]
LAYERS = ["kernels", "parallel", "workers", "cluster"]  # each may import those before it

#: Each sub-folder or module may import only those after it.
ORDER = {
    "cluster": [
        *("cli", "launch", "gpu_check", "bench", "doctor", "client", "control", "gateway"),
        *("routing", "text"),
        *("driver", "placement", "config"),
        *("engine", "protocol", "status"),
    ],
    "workers": [
        *("in_process", "actor", "runner_thread", "channel", "control_messages", "holdings"),
        *("kernel_check", "runner", "device", "host_store", "checkpoint_check", "loader"),
        *("model_files", "memory", "config", "spec", "pooling", "models", "cache", "checkpoint"),
    ],
    "kernels": [
        *("conformance", "gpu", "cpu", "reference"),
        *("interface", "arguments", "cache", "state", "weights", "candidates", "shapes"),
    ],
}

PRIVATE_HOMES = {"shardwell/core/ray_private.py", "shardwell/core/torch_private.py"}

#: Dependencies that we ask another library to use, and where.
USED_INDIRECTLY = {
    "protobuf": ("workers/checkpoint/tokenizer/sentence_piece.py", "sentencepiece_model_pb2"),
    "jinja2": ("cluster/text/template.py", "chat_template"),  # transformers renders with it
}


@cache
def sources(*folders):
    """Each file's syntax tree, by its path from the root."""
    folders = folders or (*LAYERS, "shardwell/core")
    files = sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    return {
        str(file.relative_to(ROOT)): tuple(ast.walk(ast.parse(file.read_text()))) for file in files
    }


def imports(nodes):
    """Dotted names, wherever in the file they are imported."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"a relative import of {node.module}"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def our_imports(nodes):
    return [name.split(".")[1:] for name in imports(nodes) if name.startswith("shardwell.")]


def heavy_libraries_loaded_by(modules):
    program = "".join(f"import shardwell.{module}\n" for module in modules)
    program += "import sys; print(*sorted({'ray', 'torch'} & sys.modules.keys()))"
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def test_kernels_does_not_shadow_the_package_that_transformers_needs():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def test_the_package_holds_only_its_entry_points_the_core_and_the_links():
    entries = {path.name: path for path in (ROOT / "shardwell").iterdir()}
    assert entries.keys() - {"__pycache__"} == {
        "__init__.py",
        "__main__.py",
        "py.typed",
        "core",
        "data",
        *LAYERS,
    }
    assert all(path.is_symlink() and path.exists() for path in entries["data"].iterdir())
    assert all(entries[layer].readlink() == Path("..", layer) for layer in LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_downwards(layer):
    ours = {name[0] for nodes in sources(layer).values() for name in our_imports(nodes)}
    assert layer in ours and ours <= {"core", *LAYERS[: LAYERS.index(layer) + 1]}


def test_the_core_imports_nothing_else_of_ours():
    files = sources("shardwell/core").values()
    assert {name[0] for nodes in files for name in our_imports(nodes)} == {"core"}


@pytest.mark.parametrize("layer", ORDER)
def test_imports_point_downwards_between_sub_folders(layer):
    order, upward = ORDER[layer], {}
    for file, nodes in sources(layer).items():
        if (part := Path(file).with_suffix("").parts[1]) == "__init__":
            continue
        assert part in order, f"Give {layer}/{part} its place in ORDER."
        for name in our_imports(nodes):
            if name[0] == layer and name[1] in order[: order.index(part)]:
                upward[f"{layer}.{part}", f"{layer}.{name[1]}"] = file
    assert upward == {}


def test_the_engine_imports_neither_ray_nor_torch():
    modules = []
    for file, nodes in sources("cluster/engine").items():
        assert not {name.split(".")[0] for name in imports(nodes)} & {"ray", "torch"}, file
        modules.append(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    assert heavy_libraries_loaded_by(modules) == []


def test_policy_and_the_core_import_neither_ray_nor_torch():
    core = [f"core.{Path(file).stem}" for file in sources("shardwell/core")]
    core.remove("core.torch_private")
    policy = ["cluster.engine.scheduler", "parallel.plan", "cluster.engine.policy"]
    assert heavy_libraries_loaded_by([*policy, *core]) == []


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_of_ray_and_torch_are_used_in_one_file_each():
    files = sources() | sources("scripts")
    ours = {"_exit", "_current_frames", "_replace", "_asdict", "_fields"}  # Python's own
    for node in (node for nodes in files.values() for node in nodes):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            ours.add(node.attr)
    found = set()
    for file, nodes in files.items():
        theirs = [name for name in imports(nodes) if name.split(".")[0] in ("ray", "torch")]
        if file in PRIVATE_HOMES or not theirs:
            continue
        found |= {(file, name) for name in theirs if re.search(r"\.(_[a-zA-Z]|internal_)", name)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                on_library = ast.unparse(node).split(".")[0] in ("ray", "torch", "dist")
                if on_library or node.attr not in ours:
                    found.add((file, ast.unparse(node)))
    assert found == set()


def test_no_two_public_classes_have_one_name():
    homes = defaultdict(list)
    for file, nodes in sources().items():
        for node in nodes[0].body:
            if isinstance(node, ast.ClassDef) and not is_private(node.name):
                homes[node.name].append(file)
    shared = {name: files for name, files in homes.items() if len(files) > 1}
    assert shared == {}


def test_every_dependency_is_used_and_pinned():
    def normal(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(normal, project["dependencies"]))
    modules = {name.split(".")[0] for nodes in sources().values() for name in imports(nodes)}
    providers = packages_distributions()
    imported = {normal(each) for module in modules for each in providers.get(module, [module])}
    assert declared - imported == USED_INDIRECTLY.keys()
    assert all(use in (ROOT / file).read_text() for file, use in USED_INDIRECTLY.values())
    assert declared <= set(map(normal, (ROOT / "constraints.txt").read_text().splitlines()[1:]))


@pytest.mark.parametrize("name", shardwell.__all__)
def test_public_names_resolve(name):
    value = getattr(shardwell, name)
    assert value.__name__ == name
    assert not name.endswith("Error") or issubclass(value, shardwell.ShardwellError)
