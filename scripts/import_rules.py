"""A contract for import-linter, which `pyproject.toml` names."""

from fnmatch import fnmatch

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class ExportsContract(Contract):
    """One package imports from another only through an `__init__.py`, or from a module that is listed."""

    exporting_modules = fields.SetField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        roots = self.session_options["root_packages"]
        patterns: set[str] = self.exporting_modules  # type: ignore[assignment]
        internal = [
            module
            for root in roots
            for module in graph.find_descendants(root)
            if not graph.find_children(module) and not any(fnmatch(module, pattern) for pattern in patterns)
        ]
        breaches = sorted(
            f"{importer} -> {module}"
            for module in internal
            for importer in graph.find_modules_that_directly_import(module)
            if importer.split(".")[0] != module.split(".")[0]
        )
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
