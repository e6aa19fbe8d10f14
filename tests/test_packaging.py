"""Project metadata, and the architecture rules that import-linter cannot check."""

import ast
import configparser
import re
from pathlib import Path

import transreg

ROOT = Path(__file__).parents[1]
ENGINE_ATTRIBUTE_PATTERN = re.compile(
    r"\.(r_factor|solution|estimated_breakpoints|level_contrasts)\b|model\.basis\b|spec\.family\b"
)
MODEL_KIND_MARKER = "# Model kind:"
MAX_MODEL_KIND_COMMENTS = 25


def iter_verb_paths():
    """Yield the source files of the `source_modules` of the interface contract in .importlinter."""
    config = configparser.ConfigParser()
    config.read_string((ROOT / ".importlinter").read_text("utf-8"))
    for module_name in config["importlinter:contract:interface"]["source_modules"].split():
        path = ROOT.joinpath(*module_name.split("."))
        yield from sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


def iter_unmarked_lines(path):
    """Yield `(line_number, line)` for each code line with no `MODEL_KIND_MARKER` on it or in the comment above it."""
    is_marked = False
    for line_number, line in enumerate(path.read_text("utf-8").splitlines(), start=1):
        is_marked = is_marked or MODEL_KIND_MARKER in line
        if line.lstrip().startswith("#"):
            continue
        if not is_marked:
            yield line_number, line
        is_marked = False


def test_version_matches_pyproject():
    assert f'version = "{transreg.__version__}"' in (ROOT / "pyproject.toml").read_text("utf-8")


def test_verbs_read_no_engine_attribute():
    """import-linter checks imports, but not attribute access on a model."""
    violations = [
        f"{path.relative_to(ROOT)}:{line_number}: {line.strip()}"
        for path in iter_verb_paths()
        for line_number, line in iter_unmarked_lines(path)
        if ENGINE_ATTRIBUTE_PATTERN.search(line)
    ]
    assert not violations, "\n".join(violations)


def test_model_kind_comment_count_is_within_limit():
    comment_count = sum(path.read_text("utf-8").count(MODEL_KIND_MARKER) for path in (ROOT / "transreg").rglob("*.py"))
    assert comment_count <= MAX_MODEL_KIND_COMMENTS


def test_no_closure_references_a_lazy_import():
    """Dask pickles a closure with the globals that it references, and cloudpickle rejects an unresolved lazy import."""
    violations = []
    for path in sorted((ROOT / "transreg").rglob("*.py")):
        tree = ast.parse(path.read_text("utf-8"))
        imports = [node for node in tree.body if getattr(node, "is_lazy", False)]
        lazy_names = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}
        statements = [part for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) for part in node.body]
        bodies = [node.body for part in statements for node in ast.walk(part) if isinstance(node, ast.FunctionDef)]
        bodies += [[node.body] for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
        nodes = [node for body in bodies for part in body for node in ast.walk(part) if isinstance(node, ast.Name)]
        violations += [f"{path.name}:{node.lineno}: {node.id}" for node in nodes if node.id in lazy_names]
    assert not violations
